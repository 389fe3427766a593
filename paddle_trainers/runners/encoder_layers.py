"""Runs a BertModel's own parameters over unpadded tokens, through the kernels."""
# MIGRATE: use runners.fast_model, runners.transformer and runners.choice

from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.adapters.context import AdapterContext
from paddle_trainers.adapters.modules import adapter_context
from paddle_trainers.adapters.sites import site_name
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels, kernels_for
from paddle_trainers.kernels.operands import Attending, Heads, Projection, Spans, token_flops
from paddle_trainers.models.encoders import ACTIVATIONS
from paddle_trainers.runners.llama_layers import foreign_layer, projection_of, recomputed

Tensor: TypeAlias = paddle.Tensor
nn = paddle.nn
_PARTS = ("Dropout", "LayerNorm", "Layer", "MultiHeadAttention", "TransformerEncoder", "TransformerEncoderLayer")


def encoder_unsupported_reason(encoder: Any) -> str | None:
    """Why these functions would not compute what the encoder's `forward` does; None if they would."""
    modules = ("paddlenlp.transformers.bert.modeling", "paddle_trainers.models.encoders")
    return foreign_layer(encoder, modules, [getattr(nn, name) for name in _PARTS])


def _linears(layer: Any) -> list[list[Any]]:
    attention = layer.self_attn
    shared = [attention.k_proj, attention.v_proj]
    return [[attention.q_proj], shared, [attention.out_proj], [layer.linear1], [layer.linear2]]


def _biased(linear: Any) -> Projection:
    return projection_of(linear)._replace(bias=linear.bias)


class EncoderLayers:
    """A view of the encoder as it is now: make one per batch."""

    def __init__(self, encoder: Any, dtype: Any = None) -> None:
        config, self.tables, self.layers = encoder.config, encoder.embeddings, list(encoder.encoder.layers)
        self.dtype = dtype or self.tables.word_embeddings.weight.dtype
        self.encoder = encoder
        self.adapters: AdapterContext | None = None
        count = config.num_attention_heads
        self.heads = Heads(count, count, config.hidden_size // count)
        self.epsilon, self.activation = config.layer_norm_eps, ACTIVATIONS[config.hidden_act]
        self.hidden_rate = config.hidden_dropout_prob if encoder.training else 0.0
        self.attention_rate = config.attention_probs_dropout_prob if encoder.training else 0.0
        self.projections = [[list(map(_biased, group)) for group in _linears(layer)] for layer in self.layers]

    @cached_property
    def ops(self) -> Kernels:
        return kernels_for(self.dtype)

    def _dropped(self, x: Tensor, seed: int) -> Tensor:
        return self.ops.dropout(x, self.hidden_rate, seed) if self.hidden_rate else x

    def _normed(self, norm: Any, x: Tensor, update: Tensor) -> Tensor:
        return self.ops.add_layer_norm(x, update, norm.weight, norm.bias, self.epsilon)[1]

    def embed(self, ids: np.ndarray, types: np.ndarray, positions: np.ndarray) -> Tensor:
        tables = self.tables.word_embeddings, self.tables.token_type_embeddings, self.tables.position_embeddings
        words, kinds, places = (
            self.ops.embedding(table.weight, paddle.to_tensor(index))
            for table, index in zip(tables, (ids, types, positions), strict=True)
        )
        return self._dropped(self._normed(self.tables.layer_norm, words + kinds, places), np.random.randint(2**31))

    def close(self, number: int, site: str, x: Tensor, update: Tensor) -> Tensor:
        """norm(x + update), which ends layer `number`'s "attention" or "feed_forward" part."""
        norm = partial(self._normed, self.layers[number].norm1 if site == "attention" else self.layers[number].norm2)
        return norm(x, self.adapters(site_name(number, site), x, update, norm) if self.adapters else update)

    def _layer(self, number: int, spans: Spans, wanted: np.ndarray | None, seeds: list[int], x: Tensor) -> Tensor:
        ops, (query, key_value, out, up, down) = self.ops, self.projections[number]
        kv, asking = ops.linear(x, key_value), spans
        if wanted is not None:
            x, asking = paddle.gather(x, paddle.to_tensor(wanted)), Spans(np.ones_like(wanted))
        options = Attending(self.heads.size**-0.5, False, self.attention_rate, seeds[0])
        mixed = ops.general_attention(ops.linear(x, query), kv, asking, spans, self.heads, options)
        x = self.close(number, "attention", x, self._dropped(ops.linear(mixed, out), seeds[1]))
        update = ops.linear(ops.activate(ops.linear(x, up), self.activation), down)
        return self.close(number, "feed_forward", x, self._dropped(update, seeds[2]))

    def hidden(self, x: Tensor, spans: Spans, wanted: np.ndarray | None = None, recompute: bool = False) -> Tensor:
        """The final states of embedded tokens `x`. With `wanted`, one token a row, the last layer runs only those."""
        self.adapters = adapter_context(self.encoder, self.ops, spans.lengths)
        if wanted is not None and self.adapters and self.adapters.reads_whole_rows:
            return paddle.gather(self.hidden(x, spans, None, recompute), paddle.to_tensor(wanted))
        if recompute:
            x.stop_gradient = False  # or no gradient would reach the layers above a frozen embedding
        for number, seeds in enumerate(np.random.randint(2**31, size=(len(self.layers), 3)).tolist()):
            layer = partial(self._layer, number, spans, wanted if number == len(self.layers) - 1 else None, seeds)
            x = recomputed(layer, x) if recompute else layer(x)
        return x

    def training_flops(self, lengths: np.ndarray) -> int:
        layers = sum(token_flops(group) for groups in self.projections for group in groups)
        layers += self.adapters.training_flops() if self.adapters else 0
        return int(layers * lengths.sum() + 12 * len(self.layers) * self.heads.query_width * (lengths**2).sum())
