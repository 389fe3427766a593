"""Runs a PaddleNLP Llama's own parameters over unpadded tokens, through the kernels."""
# MIGRATE: use runners.fast_model, runners.transformer and runners.choice

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.adapters.context import AdapterContext
from paddle_trainers.adapters.lora import LoraLinear
from paddle_trainers.adapters.modules import adapter_context
from paddle_trainers.adapters.sites import ATTENTION, FEED_FORWARD, has_foreign_hook, own_layers, site_name
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels, kernels_for
from paddle_trainers.kernels.operands import Heads, Projection, Spans, token_flops

Tensor: TypeAlias = paddle.Tensor
# Given a layer's number and its rotated qkv rows, returns the attention's output.
Attend = Callable[[int, Tensor], Tensor]


def _linears(layer: Any) -> list[list[Any]]:
    """A decoder layer's linear layers, grouped by the input that they share."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def foreign_layer(model: Any, modules: Sequence[str], classes: Sequence[type] = ()) -> str | None:
    """Names a layer that has a hook, or is neither of the usual classes, nor of these, nor from these modules."""
    plain = (paddle.nn.Linear, paddle.nn.Embedding, paddle.nn.LayerList, LoraLinear, *classes)
    for path, layer in own_layers(model):
        if type(layer) not in plain and type(layer).__module__ not in modules and not path.startswith("criterion"):
            return f"its layer {path} is a {type(layer).__name__}"
        if has_foreign_hook(layer):
            return f"its layer {path} has a hook"
    return None


def layers_unsupported_reason(model: Any) -> str | None:
    """The part of `unsupported_reason` that holds for a Llama's layers, whatever head is on them."""
    flags = ("alibi", "use_long_sequence_strategies", "fuse_attention_qkv", "fuse_attention_ffn", "sequence_parallel")
    for flag in flags:
        if getattr(model.config, flag, False):
            return f"the model's config sets {flag}"
    if model.config.rope_scaling_type == "dynamic_ntk":
        return "the model's RoPE scaling depends on the batch's length"
    biased = (
        f"its layer {path} has a bias" for path, x in model.named_sublayers() if getattr(x, "bias", None) is not None
    )
    return foreign_layer(model, ["paddlenlp.transformers.llama.modeling"]) or next(biased, None)


def unsupported_reason(model: Any) -> str | None:
    """Why these functions would not compute what the model's `forward` does; None if they would."""
    from paddlenlp.transformers.llama import modeling

    if not isinstance(model, modeling.LlamaForCausalLM):
        return f"the model is a {type(model).__name__}, not a LlamaForCausalLM"
    if type(model).forward is not modeling.LlamaForCausalLM.forward:
        return f"{type(model).__name__} has its own forward"
    return layers_unsupported_reason(model)


def projection_of(linear: Any) -> Projection:
    return Projection(linear.weight, lora=linear.low_rank() if isinstance(linear, LoraLinear) else None)


class LlamaLayers:
    """A view of the model as it is now: make one per batch, or per run of the decoder."""

    def __init__(self, model: Any, dtype: Any = None) -> None:
        config, self.llama = model.config, model.llama
        self.table = self.llama.embed_tokens.weight
        self.dtype = dtype or self.table.dtype
        self.epsilon = config.rms_norm_eps
        size = config.hidden_size // config.num_attention_heads
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, size)
        self.head = [] if model.lm_head is None else [Projection(model.lm_head.weight, model.lm_head.transpose_y)]
        self.norms = [(x.input_layernorm.weight, x.post_attention_layernorm.weight) for x in self.llama.layers]
        self.projections = [[list(map(projection_of, group)) for group in _linears(x)] for x in self.llama.layers]

    @cached_property
    def ops(self) -> Kernels:
        return kernels_for(self.dtype)

    @cached_property
    def adapters(self) -> AdapterContext | None:
        return adapter_context(self.llama, self.ops)

    def _adapted(self, number: int, part: str, x: Tensor, update: Tensor) -> Tensor:
        return self.adapters(site_name(number, part), x, update) if self.adapters else update

    def embed(self, ids: np.ndarray) -> Tensor:
        return self.ops.embedding(self.table, paddle.to_tensor(ids))

    def within(self, spans: Spans) -> Attend:
        """Causal attention within each row."""
        return lambda _, qkv: self.ops.attention(qkv, spans, self.heads)

    def _angles(self, positions: np.ndarray) -> list[Tensor]:
        rotary, index = self.llama.layers[0].self_attn.rotary_emb, paddle.to_tensor(positions)
        tables = (table.reshape([-1, self.heads.size]) for table in (rotary.cos_cached, rotary.sin_cached))
        return [paddle.gather(table, index)[:, : self.heads.size // 2].contiguous() for table in tables]

    def _layer(
        self,
        number: int,
        angles: list[Tensor],
        attend: Attend,
        wanted: Tensor | None,
        x: Tensor,
        update: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The layer's output is the sum of the two results; the next norm adds them as it goes."""
        ops, (qkv, out, gate_up, down), norms = self.ops, self.projections[number], self.norms[number]
        x, normed = ops.add_rms_norm(x, update, norms[0], self.epsilon)
        mixed = attend(number, ops.rotary(ops.linear(normed, qkv), *angles, self.heads))
        if wanted is not None:
            x, mixed = paddle.gather(x, wanted), paddle.gather(mixed, wanted)
        update = self._adapted(number, ATTENTION, x, ops.linear(mixed, out))
        x, normed = ops.add_rms_norm(x, update, norms[1], self.epsilon)
        return x, self._adapted(number, FEED_FORWARD, x, ops.linear(ops.swiglu(ops.linear(normed, gate_up)), down))

    def hidden(
        self,
        x: Tensor,
        positions: np.ndarray,
        attend: Attend,
        wanted: np.ndarray | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """The final hidden states of embedded tokens `x`. After the last attention, only `wanted` tokens go on."""
        angles, last = self._angles(positions), len(self.projections) - 1
        state: tuple[Tensor, ...] = (x,)
        if recompute:
            x.stop_gradient = False  # or no gradient would reach the layers above a frozen embedding
        for number in range(last + 1):
            index = paddle.to_tensor(wanted) if wanted is not None and number == last else None
            layer = partial(self._layer, number, angles, attend, index)
            state = (recomputed(partial(_summed, layer), *state),) if recompute else layer(*state)
        return self.ops.add_rms_norm(state[0], None if recompute else state[1], self.llama.norm.weight, self.epsilon)[1]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.head)

    def training_flops(self, tokens: int, supervised: int, pairs: int) -> int:
        """Attention takes 12 FLOPs for each of the `pairs` of a query and a key, and each unit of width."""
        layers = sum(token_flops(group) for groups in self.projections for group in groups)
        layers += self.adapters.training_flops() if self.adapters else 0
        attention = 12 * len(self.projections) * self.heads.query_width
        return layers * tokens + token_flops(self.head) * supervised + attention * pairs


def _summed(layer: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
    return paddle.add(*layer(x))


def recomputed(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Keeps only the layer's input, and runs the layer again in the backward pass."""
    from paddle.distributed.fleet.utils import recompute

    def run(x: Tensor) -> Tensor:
        return layer(x)

    return recompute(run, x, preserve_rng_state=not x.place.is_cpu_place())
