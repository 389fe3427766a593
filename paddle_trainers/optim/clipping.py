"""Clipping by the global norm, which is computed once a step."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.sums import Sum

Tensor: TypeAlias = paddle.Tensor
Gradients: TypeAlias = Sequence[tuple[Tensor, Tensor]]  # each parameter with its gradient


def sum_of_squares(gradients: Sequence[Tensor]) -> Sum:
    if not gradients:
        return 0.0
    half = (gradient.dtype for gradient in gradients if gradient.dtype != paddle.float32)
    return kernels_for(next(half, paddle.float32)).sum_of_squares(gradients)


def clipped_gradients(parameters: Sequence[Tensor]) -> Gradients:
    return [(each, each.grad) for each in parameters if each.grad is not None and getattr(each, "need_clip", True)]


def _local_norm(gradients: Gradients) -> float:
    return math.sqrt(float(sum_of_squares([gradient for _, gradient in gradients])))


class NormClip(paddle.nn.ClipGradByGlobalNorm):
    """Paddle's clipping, in place, by a norm that it is told or that `measure` gives."""

    def __init__(self, clip_norm: float, measure: Callable[[Gradients], float] = _local_norm) -> None:
        super().__init__(clip_norm)
        self.measure = measure
        self.known_norm: float | None = None  # of the present gradients; it serves once

    def factor(self, gradients: Gradients) -> float:
        norm = self.measure(gradients) if self.known_norm is None else self.known_norm
        self.known_norm = None
        return self.clip_norm / norm if self.clip_norm < norm < math.inf else 1.0

    @paddle.no_grad()
    def __call__(self, gradients: Gradients) -> Gradients:
        clipped = [pair for pair in gradients if pair[1] is not None and getattr(pair[0], "need_clip", True)]
        factor = self.factor(clipped)
        if factor != 1:
            for _, gradient in clipped:
                gradient.scale_(factor)
        return gradients


def clip_factor(clip: paddle.nn.ClipGradByGlobalNorm | None, parameters: Sequence[Tensor]) -> float:
    """For an optimizer that scales the gradients as it reads them."""
    if clip is None:
        return 1.0
    ours = clip if isinstance(clip, NormClip) else NormClip(clip.clip_norm)
    return ours.factor(clipped_gradients(parameters))


def use_norm_clip(optimizer: paddle.optimizer.Optimizer) -> NormClip | None:
    """Puts ours in the place of Paddle's clipping by the global norm. None if the optimizer does not clip so."""
    clip = getattr(optimizer, "_grad_clip", None)
    if clip is not None and type(clip) is paddle.nn.ClipGradByGlobalNorm:
        optimizer._grad_clip = NormClip(clip.clip_norm)
        return optimizer._grad_clip
    return clip if isinstance(clip, NormClip) else None


def clip_by_measure(optimizer: paddle.optimizer.Optimizer, measure: Callable[[Gradients], float]) -> None:
    """Has `measure` called at each update, also if nothing is clipped. A clipping of another kind stays as it is."""
    clip = optimizer._grad_clip
    if clip is None or type(clip) is paddle.nn.ClipGradByGlobalNorm:
        # Fleet would replace an instance of Paddle's class with its own, which squares in half precision.
        optimizer._grad_clip = NormClip(math.inf if clip is None else clip.clip_norm, measure).__call__
