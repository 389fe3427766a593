"""Rows of text, for causal language models and encoder-decoders."""
