"""What a run will need, before its model loads: the estimate, the limits, and `dry_run`."""
