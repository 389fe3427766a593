"""Files -> records -> token rows -> a plan of steps -> batches."""
