"""The layers of a `DecoderModel`, in plain Paddle. Activations are [rows, length, width], with their padding."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from paddle_trainers.data.batching.batches import as_array, visible
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels import reference
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.rope import Rope

# isort: split
from paddlenlp.transformers import PretrainedConfig

Tensor: TypeAlias = paddle.Tensor
KeysAndValues: TypeAlias = tuple[Tensor, Tensor]  # each [rows, keys, heads, head_dim]
F = nn.functional


def weight_attributes(config: PretrainedConfig) -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(std=config.initializer_range))


def _linear(config: PretrainedConfig, in_features: int, out_features: int, bias: bool) -> nn.Linear:
    return nn.Linear(in_features, out_features, weight_attributes(config), bias_attr=None if bias else False)


class PassInputs:
    """What the layers of one pass share: the positions, the masks and the cache."""

    def __init__(
        self,
        shape: Sequence[int],
        position_ids: Tensor | None,
        attention_mask: Tensor | None,
        cache: Sequence[KeysAndValues] | None,
        use_cache: bool,
    ) -> None:
        rows, length = shape
        self.cache = cache
        self.new_cache: list[KeysAndValues] | None = [] if use_cache else None
        cached = cache[0][0].shape[1] if cache else 0
        places = cached + np.arange(length)
        positions = places if position_ids is None else as_array(position_ids)
        self.positions = np.broadcast_to(positions, (rows, length)).astype(np.int64)

        self._distances = places[:, None] - np.arange(cached + length)
        self._sees = np.broadcast_to(self._distances >= 0, (rows, *self._distances.shape))
        if attention_mask is not None:
            self._sees = self._sees & visible(attention_mask).reshape(rows, -1, cached + length)[:, -length:]
        self._masks: dict[int | None, Tensor] = {}
        self._angles: dict[Rope, list[Tensor]] = {}

    def mask(self, window: int | None) -> Tensor:
        """To add to the scores: [rows, 1, queries, keys]. Padding sees itself, so that its softmax is finite."""
        if window not in self._masks:
            sees = self._sees if window is None else self._sees & (self._distances < window)
            additive = np.where(sees | (self._distances == 0), np.float32(0), np.float32("-inf"))
            self._masks[window] = paddle.to_tensor(additive[:, None])
        return self._masks[window]

    def cos_and_sin(self, rope: Rope) -> list[Tensor]:
        """Each [rows, length, 1, pairs]."""
        if rope not in self._angles:
            tables = rope.cos_and_sin(self.positions, self._row_lengths())
            self._angles[rope] = [paddle.to_tensor(table[:, :, None]) for table in tables]
        return self._angles[rope]

    def _row_lengths(self) -> np.ndarray:
        """For each token, by the last real token that sees it. That also holds where rows are joined."""
        sees_new = self._sees[:, :, -self.positions.shape[1] :]
        is_real = sees_new.diagonal(axis1=1, axis2=2)
        return np.where(sees_new & is_real[:, :, None], self.positions[:, :, None], 0).max(axis=1) + 1


class Norm(nn.Layer):
    """RMSNorm or LayerNorm, as the options say."""

    def __init__(self, options: DecoderOptions, size: int) -> None:
        super().__init__()
        self.epsilon = options.norm_epsilon
        self.offset = options.norm_offset
        parameter = partial(self.create_parameter, [size], dtype=paddle.get_default_dtype())
        self.weight = parameter(default_initializer=nn.initializer.Constant(1 - self.offset))
        self.bias = parameter(is_bias=True) if options.layer_norm else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            _, normed = reference.add_rms_norm(x, None, self.weight, self.epsilon, self.offset)
        else:
            _, normed = reference.add_layer_norm(x, None, self.weight, self.bias, self.epsilon)
        return normed


class _Sublayer(nn.Layer):
    """Attention or an MLP. Its output is what is added to the residual stream."""

    def __init__(self, options: DecoderOptions) -> None:
        super().__init__()
        self.options = options
        self.output_norm = Norm(options, options.hidden_size) if options.output_norms else None

    def finish(self, output: Tensor) -> Tensor:
        if self.output_norm is not None:
            output = self.output_norm(output)
        return F.dropout(output, self.options.residual_dropout, training=self.training) * self.options.residual_scale


class Attention(_Sublayer):
    def __init__(self, config: PretrainedConfig, options: DecoderOptions, number: int) -> None:
        super().__init__(options)
        self.config = config
        self.number = number
        self.window = options.windows[number]
        self.rope = options.ropes[number]
        self.scale = options.attention_scale or options.head_dim**-0.5
        query_width = options.num_heads * options.head_dim
        key_width = options.num_kv_heads * options.head_dim
        self.widths = [query_width, key_width, key_width]

        projection = partial(_linear, config, options.hidden_size, bias=options.qkv_bias)
        if options.joined_qkv:
            self.qkv_proj = projection(sum(self.widths))
        else:
            self.q_proj, self.k_proj, self.v_proj = map(projection, self.widths)
        self.o_proj = _linear(config, query_width, options.hidden_size, options.output_bias)
        if options.qk_norm:
            by_head = options.qk_norm == "each head"
            self.q_norm = Norm(options, options.head_dim if by_head else query_width)
            self.k_norm = Norm(options, options.head_dim if by_head else key_width)

    def input_layers(self) -> list[nn.Layer]:
        return [self.qkv_proj] if self.options.joined_qkv else [self.q_proj, self.k_proj, self.v_proj]

    def forward(self, x: Tensor, inputs: PassInputs) -> Tensor:
        q, k, v = self._queries_keys_and_values(x)
        if self.rope is not None:
            cos, sin = inputs.cos_and_sin(self.rope)
            q = reference.rotate_pairs(q, cos, sin, self.rope.interleaved)
            k = reference.rotate_pairs(k, cos, sin, self.rope.interleaved)
        if inputs.cache:
            old_k, old_v = inputs.cache[self.number]
            k = paddle.concat([old_k, k], axis=1)
            v = paddle.concat([old_v, v], axis=1)
        if inputs.new_cache is not None:
            inputs.new_cache.append((k, v))
        attended = self._attend(q, self._for_each_query_head(k), self._for_each_query_head(v), inputs.mask(self.window))
        return self.finish(self.o_proj(attended.flatten(2)))

    def _queries_keys_and_values(self, x: Tensor) -> list[Tensor]:
        """Each [rows, length, heads, head_dim]."""
        q, k, v = paddle.concat([layer(x) for layer in self.input_layers()], axis=-1).split(self.widths, axis=-1)
        leading = x.shape[:2]
        if self.options.qk_norm:
            q = self.q_norm(q.reshape([*leading, -1, *self.q_norm.weight.shape])).astype(v.dtype)
            k = self.k_norm(k.reshape([*leading, -1, *self.k_norm.weight.shape])).astype(v.dtype)
        return [part.reshape([*leading, -1, self.options.head_dim]) for part in (q, k, v)]

    def _for_each_query_head(self, x: Tensor) -> Tensor:
        sharing = self.options.num_heads // self.options.num_kv_heads
        return x.unsqueeze(3).tile([1, 1, 1, sharing, 1]).flatten(2, 3)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        options = self.options
        dropout = options.attention_dropout if self.training else 0.0
        if self.config.use_flash_attention and options.attention_cap is None:  # that kernel has no cap
            rescaled = q * (self.scale * options.head_dim**0.5)
            return F.scaled_dot_product_attention(rescaled, k, v, mask.astype(q.dtype), dropout)
        q, k, v = (part.transpose([0, 2, 1, 3]) for part in (q, k, v))
        scores = paddle.matmul(q * self.scale, k, transpose_y=True).astype("float32")
        weights = F.softmax(reference.soft_cap(scores, options.attention_cap) + mask).astype(v.dtype)
        return (F.dropout(weights, dropout) @ v).transpose([0, 2, 1, 3])


class MLP(_Sublayer):
    def __init__(self, config: PretrainedConfig, options: DecoderOptions) -> None:
        super().__init__(options)
        width = options.intermediate_size
        projection = partial(_linear, config, options.hidden_size, bias=options.mlp_bias)
        if options.gate == "separate":
            self.gate_proj = projection(width)
        if options.gate == "joined":
            self.gate_up_proj = projection(2 * width)
        else:
            self.up_proj = projection(width)
        self.down_proj = _linear(config, width, options.hidden_size, options.mlp_bias)

    def input_layers(self) -> list[nn.Layer]:
        if self.options.gate == "separate":
            return [self.gate_proj, self.up_proj]
        return [self.gate_up_proj if self.options.gate == "joined" else self.up_proj]

    def forward(self, x: Tensor) -> Tensor:
        hidden = paddle.concat([layer(x) for layer in self.input_layers()], axis=-1)
        activate = reference.gated if self.options.gate else reference.activate
        return self.finish(self.down_proj(activate(hidden, self.options.activation)))


class DecoderLayer(nn.Layer):
    def __init__(self, config: PretrainedConfig, options: DecoderOptions, number: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(options, options.hidden_size) if options.input_norms else None
        self.self_attn = Attention(config, options, number)
        self.post_attention_layernorm = Norm(options, options.hidden_size) if options.input_norms else None
        self.mlp = MLP(config, options)

    def forward(self, x: Tensor, inputs: PassInputs) -> Tensor:
        x = x + self.self_attn(_normed(self.input_layernorm, x), inputs)
        return x + self.mlp(_normed(self.post_attention_layernorm, x))


def _normed(norm: Norm | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


class LMHead(nn.Layer):
    """As PaddleNLP's: `weight` is [width, tokens], or with `transpose_y` the embedding's own [tokens, width]."""

    def __init__(self, config: PretrainedConfig, options: DecoderOptions, embedding: Tensor | None) -> None:
        super().__init__()
        self.scale = options.logit_scale
        self.cap = options.logit_cap
        self.transpose_y = embedding is not None
        if embedding is None:
            shape = [options.hidden_size, options.vocab_size]
            self.weight = self.create_parameter(shape, weight_attributes(config), paddle.get_default_dtype())
        else:
            self.weight = embedding

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(paddle.matmul(x, self.weight, transpose_y=self.transpose_y))

    def finish(self, products: Tensor) -> Tensor:
        """The logits, from the products with the weight."""
        return reference.soft_cap(products if self.scale == 1 else products * self.scale, self.cap)
