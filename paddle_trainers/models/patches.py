"""Corrections to the models of Paddle and PaddleNLP that need their private members.

Only this file and trainers/base.py touch PaddleNLP's, so these two are what a port to another release has to check.
"""

from functools import partial

from paddle_trainers.framework import paddle

# isort: split
from paddle import nn
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM


def build_with_one_rotary_table(model_class: type[LlamaForCausalLM], config: LlamaConfig) -> LlamaForCausalLM:
    """Each layer would build its own table: 4 GB for Llama 3.1. Build them tiny, then share one of full size."""
    length = config.max_position_embeddings
    config.max_position_embeddings = 1
    model = model_class(config)
    config.max_position_embeddings = length
    if config.use_long_sequence_strategies or not config.rope:
        return model

    first = model.llama.layers[0].self_attn
    first.max_position_embeddings = length
    first._init_rope()
    for layer in model.llama.layers:
        layer.self_attn.max_position_embeddings = length
        layer.self_attn.rotary_emb = first.rotary_emb
    return model


def set_layer_norm_epsilon(model: nn.Layer, epsilon: float) -> None:
    """PaddleNLP's BERT sets its config's only as it draws random weights."""
    for layer in model.sublayers():
        if isinstance(layer, nn.LayerNorm):
            layer._epsilon = epsilon


def patch_layer_norms(model: nn.Layer) -> None:
    """On a CPU, Paddle's LayerNorm leaves a frozen weight out of its input's gradient. Patched, it does not."""
    for layer in model.sublayers():
        if type(layer) is nn.LayerNorm and len(layer._normalized_shape) == 1:
            layer.forward = partial(_layer_norm_forward, layer)


def _layer_norm_forward(norm: nn.LayerNorm, x: paddle.Tensor) -> paddle.Tensor:
    is_frozen = norm.weight is not None and norm.weight.stop_gradient
    if not is_frozen or x.stop_gradient or not x.place.is_cpu_place():
        return nn.LayerNorm.forward(norm, x)
    scaled = nn.functional.layer_norm(x, norm._normalized_shape, epsilon=norm._epsilon) * norm.weight
    return scaled if norm.bias is None else scaled + norm.bias
