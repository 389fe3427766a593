"""Fused operations, each with a plain Paddle twin that defines what is right."""
