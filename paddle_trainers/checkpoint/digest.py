"""The `base_digest` of a model, by which LoRA weights and checkpoints recognise the weights that they started from."""

import hashlib
from collections.abc import Mapping

from paddle_trainers.adapters.lora import is_base_weight
from paddle_trainers.framework import nn, paddle
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.tensors import peek, unique_weights
from paddle_trainers.models.weights import sample_digest


def combined_digest(by_weight: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(by_weight[name] for name in sorted(by_weight))).hexdigest()[:16]


def digest_of_frozen(model: nn.Layer) -> str | None:
    """For a model that PaddleNLP loaded. None where its weights may have been rounded, fused, merged or trained."""
    weights = {name: weight for name, weight in unique_weights(model).items() if is_base_weight(name)}
    is_exact = all(weight.stop_gradient and weight.dtype == paddle.float32 for weight in weights.values())
    is_fused = any(getattr(model.config, key, False) for key in ("fuse_attention_qkv", "fuse_attention_ffn"))
    is_merged = any(getattr(layer, "merged", False) for layer in model.sublayers())
    if not (is_exact and family_of_model(model).is_decoder) or is_fused or is_merged:
        return None
    return combined_digest({name: sample_digest(peek(weight)) for name, weight in weights.items()})
