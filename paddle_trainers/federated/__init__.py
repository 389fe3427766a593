"""Assign-Then-Contrast: clients with different tasks improve one encoder and keep their files."""
