"""A PaddleNLP T5's or BART's own parameters, as two stacks and a head for the fast path."""
# MIGRATE: use runners.fast_model, runners.transformer and runners.choice

from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.adapters.lora import LoraLinear
from paddle_trainers.adapters.modules import adapter_context
from paddle_trainers.adapters.sites import ATTENTION, FEED_FORWARD, has_foreign_hook, own_layers, site_name
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels, kernels_for
from paddle_trainers.kernels.operands import Heads, Projection
from paddle_trainers.runners.stacks import Block, Norm, Stack, Sublayer

Tensor: TypeAlias = paddle.Tensor
nn = paddle.nn
_PLAIN_LAYERS = (
    *(nn.Linear, nn.Embedding, nn.LayerList, nn.LayerNorm, nn.Dropout, nn.MultiHeadAttention, LoraLinear),
    *(nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.TransformerDecoder, nn.TransformerDecoderLayer),
)
_T5_ACTIVATIONS = {"relu": "relu", "gated-gelu": "gelu_tanh", "gated-silu": "silu"}


@dataclass
class Seq2SeqLayers:
    """A view of the model as it is now: make one per batch, or per run of the decoder."""

    ops: Kernels
    dtype: Any
    encoder: Stack
    decoder: Stack
    head: list[Projection]
    head_scale: float = 1.0

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden if self.head_scale == 1 else hidden * self.head_scale, self.head)


def unsupported_reason(model: Any) -> str | None:
    """Why `layers_of` would not compute what the model's `forward` does; None if it would."""
    from paddlenlp.transformers import BartForConditionalGeneration, T5ForConditionalGeneration, activations

    known = [cls for cls in (T5ForConditionalGeneration, BartForConditionalGeneration) if isinstance(model, cls)]
    if not known:
        return f"the model is a {type(model).__name__}, not a T5 or a BART"
    if type(model).forward is not known[0].forward:
        return f"{type(model).__name__} has its own forward"
    if model.config.model_type == "bart" and model.config.activation_function not in ("gelu", "relu"):
        return f"its activation is {model.config.activation_function}"
    for path, layer in own_layers(model):
        if type(layer) not in _PLAIN_LAYERS and type(layer).__module__ not in (
            known[0].__module__,
            activations.__name__,
        ):
            return f"its layer {path} is a {type(layer).__name__}"
        if has_foreign_hook(layer):
            return f"its layer {path} has a hook"
    return None


def projections(*linears: Any) -> list[Projection]:
    terms = (linear.low_rank() if isinstance(linear, LoraLinear) else None for linear in linears)
    return [Projection(linear.weight, lora=term, bias=linear.bias) for linear, term in zip(linears, terms, strict=True)]


def _rate(layer: Any) -> float:
    """Of a dropout layer, or of an attention's dropout."""
    return (layer.p if isinstance(layer, nn.Dropout) else layer.dropout) if layer.training else 0.0


def _t5_norm(norm: Any) -> Norm:
    return Norm(norm.weight, None, norm.variance_epsilon)


def _t5_block(block: Any) -> Block:
    def sublayer(layer: Any, inner: list[Any], out: Any, dropout: Any) -> Sublayer:
        linears = projections(*inner), projections(out)
        return Sublayer(_t5_norm(layer.layer_norm), *linears, _rate(dropout), _rate(layer.dropout))

    def attention(layer: Any, inner: Any) -> Sublayer:
        return sublayer(layer, [inner.q, inner.k, inner.v], inner.o, inner)

    own, *cross, feed = block.layer
    dense = feed.DenseReluDense
    return Block(
        attention(own, own.SelfAttention),
        attention(cross[0], cross[0].EncDecAttention) if cross else None,
        sublayer(feed, [dense.wi] if hasattr(dense, "wi") else [dense.wi_0, dense.wi_1], dense.wo, dense.dropout),
    )


def _t5_stack(ops: Kernels, stack: Any) -> Stack:
    first = stack.block[0].layer[0].SelfAttention

    def position_bias(reach: int) -> Tensor:
        distances = paddle.arange(-reach, reach + 1, dtype="int64")
        buckets = first._relative_position_bucket(distances, not stack.is_decoder, first.relative_attention_num_buckets)
        return first.relative_attention_bias(buckets).t().contiguous()

    return Stack(
        ops,
        blocks=[_t5_block(block) for block in stack.block],
        heads=Heads(first.n_heads, first.n_heads, first.key_value_proj_dim),
        scale=1.0,
        causal=stack.is_decoder,
        activation=_T5_ACTIVATIONS[stack.config.feed_forward_proj],
        norm=_t5_norm(stack.final_layer_norm),
        norm_first=True,
        dropout=_rate(stack.dropout),
        embed=lambda ids, _: ops.embedding(stack.embed_tokens.weight, paddle.to_tensor(ids)),
        position_bias=position_bias,
    )


def _layer_norm(norm: Any) -> Norm:
    return Norm(norm.weight, norm.bias, norm._epsilon)


def transformer_block(layer: Any) -> Block:
    """Paddle's TransformerEncoderLayer or TransformerDecoderLayer, with its norms after the sublayers."""

    def sublayer(number: int, inner: list[Any], out: Any, dropout: Any) -> Sublayer:
        rates = _rate(dropout), _rate(getattr(layer, f"dropout{number}"))
        return Sublayer(_layer_norm(getattr(layer, f"norm{number}")), projections(*inner), projections(out), *rates)

    def attention(number: int, inner: Any) -> Sublayer:
        return sublayer(number, [inner.q_proj, inner.k_proj, inner.v_proj], inner.out_proj, inner)

    cross = attention(2, layer.cross_attn) if hasattr(layer, "cross_attn") else None
    feed = sublayer(3 if cross else 2, [layer.linear1], layer.linear2, layer.dropout)
    return Block(attention(1, layer.self_attn), cross, feed)


def _bart_stack(ops: Kernels, stack: Any, side: str) -> Stack:
    layers, table = getattr(stack, side).layers, getattr(stack, f"{side}_embed_positions")
    first = layers[0].self_attn

    def embed(ids: np.ndarray, positions: np.ndarray) -> Tensor:
        tokens = ops.embedding(stack.embed_tokens.weight, paddle.to_tensor(ids))
        return tokens * stack.embed_scale + ops.embedding(table.weight, paddle.to_tensor(positions + table.offset))

    return Stack(
        ops,
        blocks=[transformer_block(layer) for layer in layers],
        heads=Heads(first.num_heads, first.num_heads, first.head_dim),
        scale=first.head_dim**-0.5,
        causal=side == "decoder",
        activation=stack.config.activation_function,
        norm=_layer_norm(getattr(stack, f"{side}_layernorm_embedding")),
        norm_first=False,
        dropout=_rate(getattr(stack, f"{side}_dropout")),
        embed=embed,
    )


def _with_adapters(model: Any, encoder: Stack, decoder: Stack) -> tuple[Stack, Stack]:
    if not (adapters := adapter_context(model, encoder.ops)):
        return encoder, decoder
    for stack, first in ((encoder, 0), (decoder, len(encoder.blocks))):
        for index, (own, cross, feed) in enumerate(stack.blocks):
            sites = site_name(first + index, ATTENTION), site_name(first + index, FEED_FORWARD)
            own, feed = (x._replace(adapt=partial(adapters, site)) for x, site in zip((own, feed), sites, strict=True))
            stack.blocks[index] = Block(own, cross, feed)
            stack.adapter_flops += adapters.training_flops(sites)
    return encoder, decoder


def layers_of(model: Any, dtype: Any = None) -> Seq2SeqLayers:
    """For a model with no `unsupported_reason`. `dtype` is that of mixed precision, if any."""
    config, base = model.config, getattr(model, model.base_model_prefix)
    dtype = dtype or base.shared.weight.dtype
    ops = kernels_for(dtype)
    if config.model_type == "bart":
        head = Projection(model.lm_head_weight, True, bias=model.final_logits_bias[0])
        stacks = _bart_stack(ops, base.encoder, "encoder"), _bart_stack(ops, base.decoder, "decoder")
        return Seq2SeqLayers(ops, dtype, *_with_adapters(model, *stacks), [head])
    stacks = _with_adapters(model, _t5_stack(ops, base.encoder), _t5_stack(ops, base.decoder))
    if config.tie_word_embeddings:
        return Seq2SeqLayers(ops, dtype, *stacks, [Projection(base.shared.weight, True)], config.d_model**-0.5)
    return Seq2SeqLayers(ops, dtype, *stacks, projections(model.lm_head))
