"""The keys that say how wide a batch is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.data.batching.answers import UnpairedCollator
from paddle_trainers.data.batching.batches import Collator
from paddle_trainers.data.batching.loaders import Collate
from paddle_trainers.data.batching.seq2seq import Seq2SeqCollator
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import longest_input


def with_padding(collator: Collate, settings: FinetuneSettings, config: Mapping[str, Any]) -> Collate:
    """One of our collators, with the widths that the settings ask for. `config` is the model's."""
    longest = min(settings.max_length, longest_input(config) or settings.max_length)
    multiple = settings.pad_to_multiple_of or 1
    if isinstance(collator, UnpairedCollator):
        return replace(collator, max_length=longest)
    if isinstance(collator, Seq2SeqCollator):
        return _for_seq2seq(replace(collator, sources=replace(collator.sources, multiple=multiple)), settings, longest)
    if isinstance(collator, Collator):
        is_fixed = settings.pad_to_max_length or getattr(settings, "sequence_parallel", False)  # which needs one shape
        return replace(collator, length=longest if is_fixed else None, multiple=multiple)
    return collator


def _for_seq2seq(collator: Seq2SeqCollator, settings: FinetuneSettings, longest: int) -> Seq2SeqCollator:
    if not settings.pad_to_max_length:
        return collator
    if settings.src_length >= settings.max_length:
        raise UserError("pad_to_max_length pads sources to src_length and targets to the rest. Lower src_length.")
    sources = replace(collator.sources, length=min(settings.src_length, longest))
    return replace(collator, sources=sources, label_length=min(settings.max_length - settings.src_length, longest))
