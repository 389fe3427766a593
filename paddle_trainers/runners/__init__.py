"""A model on a batch: the fast path or the stock path."""
