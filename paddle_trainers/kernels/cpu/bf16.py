"""The ops that differ under `bf16` on a CPU. They take and give float32 tensors like the others.

Their products round both factors to bfloat16, and they keep their inputs for the backward pass in bfloat16.
"""

import ctypes
from functools import partial

from paddle_trainers.kernels.cpu import rowwise_ops, weight_ops
from paddle_trainers.kernels.native import INTEGER, functions

linear = partial(weight_ops.linear, bf16=True)
activate = partial(rowwise_ops.activate, bf16=True)
gated = partial(rowwise_ops.gated, bf16=True)
swiglu = partial(gated, kind="silu")


def has_instructions() -> bool:
    """Whether the kernels were built for a processor that multiplies bfloat16. If not, the products are float32's."""
    answer = INTEGER()
    functions()["has_bf16_products"](ctypes.addressof(answer))
    return bool(answer.value)
