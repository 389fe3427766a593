"""Gives PaddleNLP's own layers fused GPU operations, for a split model, which cannot take the fast path."""

from functools import partial

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels

# isort: split
from paddlenlp.transformers.llama.modeling import LlamaRMSNorm
from paddlenlp.transformers.mistral.modeling import MistralRMSNorm
from paddlenlp.transformers.qwen2.modeling import Qwen2RMSNorm

_NORMS = (LlamaRMSNorm, MistralRMSNorm, Qwen2RMSNorm)


def fuse_layers(model: paddle.nn.Layer, ops: Kernels) -> None:
    """With those of `ops` that passed their probes. PaddleNLP's own fused norm needs an extension built by hand."""
    has_plain_rope = not getattr(getattr(model, "config", None), "use_long_sequence_strategies", False)
    for layer in model.sublayers():
        if type(layer) in _NORMS and "add_rms_norm" in ops.fused:
            layer.forward = partial(_norm_forward, layer, ops)
        if hasattr(layer, "use_fused_rope") and has_plain_rope and "rotary" in ops.fused:
            layer.use_fused_rope = True


def _norm_forward(norm: paddle.nn.Layer, ops: Kernels, x: paddle.Tensor) -> paddle.Tensor:
    _, normed = ops.add_rms_norm(x, None, norm.weight, norm.variance_epsilon)
    return normed
