"""Paddle's AdamW, with a CPU step that clips, updates and clears in one pass over memory."""

from collections.abc import Sequence

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.operands import AdamState, AdamStep
from paddle_trainers.optim.clipping import clip_factor


class FusedAdamW(paddle.optimizer.AdamW):
    """For float32 parameters in one group. Its state is AdamW's, so either can resume the other's run."""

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
            clip=clip_factor(self._grad_clip, parameters),
        )
        kernels_for().adamw([self._state_of(parameter) for parameter in parameters], step)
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
