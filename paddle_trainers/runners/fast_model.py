"""A whole model on the fast path: its family's description, made into stacks that run its active adapters."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from paddle_trainers.adapters.modules import adapter_context
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.kernels.reference import soft_cap
from paddle_trainers.models.block import FastPathSpec, LMHeadSpec
from paddle_trainers.models.families import family_of_model
from paddle_trainers.runners.transformer import TransformerStack

Tensor: TypeAlias = paddle.Tensor


def _fast_path_of(model: paddle.nn.Layer) -> FastPathSpec:
    spec = family_of_model(model).fast_path(model.config)
    if spec is None:
        raise ValueError(f"A {type(model).__name__} has no fast path. Ask choose_path first.")
    return spec


def stacks_of(backbone: paddle.nn.Layer, dtype: str | None = None) -> tuple[TransformerStack | None, TransformerStack]:
    """The encoder, if there is one, and the decoder."""
    spec = _fast_path_of(backbone).describe_backbone(backbone)
    assert spec.decoder is not None, "an encoder alone runs through `encode`"
    encoder = TransformerStack(spec.encoder, dtype) if spec.encoder else None
    decoder = TransformerStack(spec.decoder, dtype, first_layer=len(spec.encoder.blocks) if spec.encoder else 0)
    decoder.adapters = adapter_context(backbone, decoder.ops)
    if encoder:
        encoder.adapters = decoder.adapters
    return encoder, decoder


@dataclass
class FastLanguageModel:
    """A causal language model or an encoder-decoder, as it is now: make one for each batch or run of generation."""

    encoder: TransformerStack | None
    decoder: TransformerStack
    head: LMHeadSpec

    @classmethod
    def of(cls, model: paddle.nn.Layer, dtype: str | None = None) -> "FastLanguageModel":
        """`dtype` is that of mixed precision, if any."""
        describe_lm_head = _fast_path_of(model).describe_lm_head
        assert describe_lm_head is not None, "the family has no language model"
        encoder, decoder = stacks_of(getattr(model, model.base_model_prefix), dtype)
        return cls(encoder, decoder, describe_lm_head(model))

    def logits(self, hidden: Tensor) -> Tensor:
        return soft_cap(self.uncapped_logits(hidden), self.head.cap)

    def uncapped_logits(self, hidden: Tensor) -> Tensor:
        """For the loss, which applies the cap in place."""
        if self.head.input_scale != 1:
            hidden = hidden * self.head.input_scale
        return self.decoder.ops.project(hidden, [self.head.projection])


class FastEncoder:
    """An encoder alone, as it is now: make one for each batch."""

    def __init__(self, backbone: paddle.nn.Layer, dtype: str | None = None) -> None:
        spec = _fast_path_of(backbone).describe_backbone(backbone)
        assert spec.encoder is not None, "the family has no encoder"
        self.backbone = backbone
        self.stack = TransformerStack(spec.encoder, dtype)

    def encode(
        self, rows: Sequences, wanted: np.ndarray | None = None, *, first_position: int = 0, recompute: bool = False
    ) -> Tensor:
        """The final hidden states of all tokens, or of the `wanted` ones, which are one of each sequence."""
        stack = self.stack
        stack.adapters = adapter_context(self.backbone, stack.ops, rows.lengths)
        if wanted is not None and stack.adapters and stack.adapters.reads_whole_rows:
            states = self.encode(rows, first_position=first_position, recompute=recompute)
            return paddle.gather(states, paddle.to_tensor(wanted))
        positions = rows.positions + first_position
        x = stack.embed(rows.ids, positions, rows.types)
        return stack.forward(x, positions, Spans(rows.lengths), wanted=wanted, recompute=recompute)
