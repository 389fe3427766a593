"""Ranks and threads."""
