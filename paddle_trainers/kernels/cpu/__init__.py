"""The fused ops for a CPU, in float32. reference.py says what each computes."""

from paddle_trainers.kernels.cpu.attention_ops import attention, cached_attention, general_attention, rotary
from paddle_trainers.kernels.cpu.norm_ops import add_layer_norm, add_rms_norm, qk_norm
from paddle_trainers.kernels.cpu.optimizer_ops import adafactor, adamw, sum_of_squares
from paddle_trainers.kernels.cpu.rowwise_ops import activate, cross_entropy, dropout, gated, scaled_sum, swiglu
from paddle_trainers.kernels.cpu.weight_ops import embedding, linear

__all__ = [
    "activate",
    "adafactor",
    "adamw",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "cached_attention",
    "cross_entropy",
    "dropout",
    "embedding",
    "gated",
    "general_attention",
    "linear",
    "qk_norm",
    "rotary",
    "scaled_sum",
    "sum_of_squares",
    "swiglu",
]
