"""Prompts with preferred and unwanted answers, through the readers, templates and cache of data/text."""
