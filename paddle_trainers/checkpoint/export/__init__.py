"""Writes a run for other programs: transformers, peft and llama.cpp. `formats.py` is the place to start."""

from paddle_trainers.checkpoint.export.transformers_files import write_transformers

__all__ = ["write_transformers"]
