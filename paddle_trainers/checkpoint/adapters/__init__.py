"""Folders of adapters and of LoRA weights."""
