"""The gradient's norm and AdamW's update, each over all parameters in one call, and Adafactor's update."""

import ctypes
from collections.abc import Sequence

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.kernels.adafactor import AdafactorStep
from paddle_trainers.kernels.native import DOUBLE, INTEGER, POINTER, address, c_array, call, element_count
from paddle_trainers.kernels.operands import AdamState, AdamStep


def sum_of_squares(tensors: Sequence[paddle.Tensor]) -> float:
    sizes = [element_count(tensor) for tensor in tensors]
    pointers = [address(tensor, *tensor.shape) for tensor in tensors]
    result = ctypes.c_double()
    call("sum_of_squares", len(tensors), c_array(sizes, INTEGER), c_array(pointers, POINTER), ctypes.addressof(result))
    return result.value


def adamw(states: Sequence[AdamState], step: AdamStep) -> None:
    if not len(states) == len(step.rates) == len(step.decays):
        raise ValueError("Each parameter needs one rate and one decay.")
    sizes = [element_count(state.parameter) for state in states]
    pointers = []
    for state in states:
        shape = state.parameter.shape
        pointers += [
            address(state.parameter, *shape),
            address(state.gradient, *shape),
            address(state.moment1, *shape),
            address(state.moment2, *shape),
            address(state.beta1_power, 1),
            address(state.beta2_power, 1),
        ]
    call(
        "adamw",
        len(states),
        c_array(sizes, INTEGER),
        c_array(pointers, POINTER),
        c_array(step.rates, DOUBLE),
        c_array(step.decays, DOUBLE),
        step.beta1,
        step.beta2,
        step.epsilon,
        step.clip,
    )


def adafactor(
    weight: paddle.Tensor, gradient: paddle.Tensor, moments: Sequence[paddle.Tensor], step: AdafactorStep
) -> None:
    shape = weight.shape
    if len(shape) > 2 or weight.dtype != paddle.float32 or not weight.place.is_cpu_place():
        reference.adafactor(weight, gradient, moments, step)
        return
    if len(shape) == 2:
        rows, columns = shape
        moment_addresses = [address(moments[0], rows, 1), address(moments[1], 1, columns)]
    else:
        rows = 1
        columns = element_count(weight)
        moment_addresses = [0, address(moments[0], *shape)]
    gradient = gradient.contiguous()
    call("adafactor", rows, columns, address(weight, *shape), address(gradient, *shape), *moment_addresses, *step)
