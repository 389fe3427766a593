"""Paddle's AdamW, with a CPU step that clips, updates and clears in one pass over memory."""

from collections.abc import Sequence

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.operands import AdamState, AdamStep
from paddle_trainers.sums import Sum


def squared_norm(parameters: Sequence[paddle.Tensor]) -> Sum:
    """Of their gradients."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    half_types = [gradient.dtype for gradient in gradients if gradient.dtype != paddle.float32]
    return kernels_for(half_types[0] if half_types else "float32").sum_of_squares(gradients)


def gradient_norm(parameters: Sequence[paddle.Tensor]) -> float:
    return float(squared_norm(parameters)) ** 0.5


class FusedAdamW(paddle.optimizer.AdamW):
    """For float32 parameters in one group. Its state is AdamW's, so either can resume the other's run."""

    known_norm: float | None = None  # of the present gradients; saves a pass over them
    _gradients_are_zero = False

    @staticmethod
    def fits(parameters: Sequence[paddle.Tensor]) -> bool:
        for parameter in parameters:
            if parameter.dtype != paddle.float32 or not parameter.place.is_cpu_place() or not parameter.need_clip:
                return False
        return "adamw" in kernels_for().fused

    @paddle.no_grad()
    def step(self) -> None:
        trained = [parameter for parameter in self._parameter_list if not parameter.stop_gradient]
        parameters = [parameter for parameter in trained if parameter.grad is not None]
        self._create_accumulators(paddle.base.framework.default_main_program().global_block(), parameters)
        rate = self.get_lr()
        step = AdamStep(
            rates=[rate * parameter.optimize_attr.get("learning_rate", 1.0) for parameter in parameters],
            decays=[self._decay_of(parameter) for parameter in parameters],
            beta1=self._beta1,
            beta2=self._beta2,
            epsilon=self._epsilon,
            clip=self._clip_factor(parameters),
        )
        kernels_for().adamw([self._state_of(parameter) for parameter in parameters], step)
        self.known_norm = None
        self._gradients_are_zero = True

    def clear_grad(self, set_to_zero: bool = True, **kwargs: object) -> None:
        if not (self._gradients_are_zero and set_to_zero):
            super().clear_grad(set_to_zero, **kwargs)
        self._gradients_are_zero = False

    def _state_of(self, parameter: paddle.Tensor) -> AdamState:
        name = parameter.name
        return AdamState(
            parameter=parameter,
            gradient=parameter.grad,
            moment1=self._accumulators[self._moment1_acc_str][name],
            moment2=self._accumulators[self._moment2_acc_str][name],
            beta1_power=self._accumulators[self._beta1_pow_acc_str][name],
            beta2_power=self._accumulators[self._beta2_pow_acc_str][name],
        )

    def _decay_of(self, parameter: paddle.Tensor) -> float:
        decays = self._apply_decay_param_fun is None or self._apply_decay_param_fun(parameter.name)
        return self._weight_decay if decays else 0.0

    def _clip_factor(self, parameters: Sequence[paddle.Tensor]) -> float:
        if self._grad_clip is None:
            return 1.0
        norm = gradient_norm(parameters) if self.known_norm is None else self.known_norm
        return self._grad_clip.clip_norm / max(norm, self._grad_clip.clip_norm)
