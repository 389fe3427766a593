"""What a run stores to be resumed or used."""
