"""Corrections to the models of Paddle and PaddleNLP that need their private members.

Only this file and trainers/base.py touch PaddleNLP's, so these two are what a port to another release has to check.
"""

from functools import partial, wraps
from pathlib import Path

from paddle_trainers.framework import paddle

# isort: split
from paddle import nn
from paddlenlp.transformers import PretrainedConfig, PretrainedModel


def build_with_one_rotary_table(model_class: type[PretrainedModel], config: PretrainedConfig) -> PretrainedModel:
    """Each layer would build its own table: 4 GB for Llama 3.1. Build them tiny, then share one of full size."""
    length = config.max_position_embeddings
    config.max_position_embeddings = 1
    model = model_class(config)
    config.max_position_embeddings = length
    if getattr(config, "use_long_sequence_strategies", False) or not getattr(config, "rope", True):
        return model

    attentions = [layer.self_attn for layer in model.base_model.layers]
    first = attentions[0]
    first.max_position_embeddings = length
    if hasattr(first, "_init_rope"):  # a Llama's, which knows the scalings
        first._init_rope()
    else:
        first.rotary_emb = type(first.rotary_emb)(first.head_dim, length, config.rope_theta)
    for attention in attentions:
        attention.max_position_embeddings = length
        attention.rotary_emb = first.rotary_emb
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


def _note_folders_in_from_pretrained() -> None:
    """A model from PaddleNLP's `from_pretrained` does not know its folder, which LoRA weights for it have to name."""
    load_weights = PretrainedModel._load_pretrained_model.__func__

    @wraps(load_weights)
    def load_and_note(cls: type[PretrainedModel], model: PretrainedModel, *given: object, **named: object) -> object:
        files = named.get("resolved_archive_file")  # one, or a list of shards
        file = files[0] if isinstance(files, list) and files else files
        if isinstance(file, str):
            model.base_name = str(Path(file).parent.resolve())
        return load_weights(cls, model, *given, **named)

    PretrainedModel._load_pretrained_model = classmethod(load_and_note)


_note_folders_in_from_pretrained()  # a script loads its model before it makes a trainer
