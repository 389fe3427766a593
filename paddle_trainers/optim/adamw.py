"""Paddle's AdamW, with a CPU step that clips, updates and clears in one pass over memory."""

from typing import Any

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.operands import AdamState, AdamStep


def gradient_norm(parameters: list[paddle.Tensor]) -> float:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    dense = all(gradient.dtype == paddle.float32 for gradient in gradients)
    return kernels_for("float32" if dense else "float16").sum_of_squares(gradients) ** 0.5


class FusedAdamW(paddle.optimizer.AdamW):
    """For float32 parameters in one group. Its state is AdamW's, so either can resume the other's run."""

    known_norm: float | None = None  # of the present gradients; saves a pass over them
    _cleared = False

    @staticmethod
    def fits(parameters: list[paddle.Tensor]) -> bool:
        plain = all(p.dtype == paddle.float32 and p.place.is_cpu_place() and p.need_clip for p in parameters)
        return plain and "adamw" in kernels_for().fused

    @paddle.no_grad()
    def step(self) -> None:
        parameters = [p for p in self._parameter_list if not p.stop_gradient and p.grad is not None]
        self._create_accumulators(paddle.base.framework.default_main_program().global_block(), parameters)
        names = (self._moment1_acc_str, self._moment2_acc_str, self._beta1_pow_acc_str, self._beta2_pow_acc_str)
        states = [AdamState(p, p.grad, *(self._accumulators[name][p.name] for name in names)) for p in parameters]
        clip = 1.0
        if self._grad_clip is not None:
            norm = gradient_norm(parameters) if self.known_norm is None else self.known_norm
            clip = self._grad_clip.clip_norm / max(norm, self._grad_clip.clip_norm)
        rate, decays = self.get_lr(), self._apply_decay_param_fun or (lambda name: True)
        rates = [rate * p.optimize_attr.get("learning_rate", 1.0) for p in parameters]
        shrinks = [self._weight_decay if decays(p.name) else 0.0 for p in parameters]
        kernels_for().adamw(states, AdamStep(rates, shrinks, self._beta1, self._beta2, self._epsilon, clip))
        self.known_norm, self._cleared = None, True

    def clear_grad(self, set_to_zero: bool = True, **kwargs: Any) -> None:
        if not (self._cleared and set_to_zero):
            super().clear_grad(set_to_zero, **kwargs)
        self._cleared = False
