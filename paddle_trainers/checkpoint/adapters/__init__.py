"""Folders of adapters and of LoRA weights.

Three readers, which import no Paddle, each turn a folder into `SavedAdapters` (saved.py): index.py reads ours,
library_files.py those of the `adapters` library, and lora_folder.py PaddleNLP's and peft's LoRA. files.py and
lora_files.py move the weights between a folder and a model. wrapper_files.py does that for a model in one of
PaddleNLP's own wrappers, and prefix_folder.py reads the settings of a tuned prefix.
"""
