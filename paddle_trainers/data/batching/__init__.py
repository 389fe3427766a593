"""From token rows to the batches of each step."""
