"""Reads the settings of a call: a config file, and the keys given beside it."""
