"""The config keys of preference tuning."""

from dataclasses import KW_ONLY, dataclass

from paddle_trainers.config.checks import above, at_least
from paddle_trainers.config.inherited import model_parallel_mode, sharding_options
from paddle_trainers.config.keys import Effect, Settings, key, own_keys
from paddle_trainers.config.task_names import PREFERENCE_TASKS
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError

_ODDS_RATIO = ("or", "orpo")
_ALWAYS_REFERENCE_FREE = ("simpo", *_ODDS_RATIO)
_MAY_BE_REFERENCE_FREE = ("sigmoid", "hinge", "ipo", *_ALWAYS_REFERENCE_FREE)
_SMOOTHED = ("sigmoid", "simpo")


@dataclass
class PreferenceSettings(Settings):
    _: KW_ONLY  # so that the released keys keep their positions
    beta: float = key(
        0.1,
        "Scales a log-ratio into a reward. A higher one keeps the model nearer to its reference.",
        check=above(0),
        effects=Effect.REFUSES_RESUME,
        tasks=PREFERENCE_TASKS,
    )
    pref_loss_ratio: float = key(
        1.0, "The weight of the pairs' loss.", check=at_least(0), effects=Effect.REFUSES_RESUME, tasks=("dpo",)
    )
    sft_loss_ratio: float = key(
        0.0,
        "The weight of the chosen answers' cross-entropy. 1 with loss_type=orpo.",
        check=at_least(0),
        effects=Effect.REFUSES_RESUME,
        tasks=("dpo",),
    )
    simpo_gamma: float = key(
        0.5,
        "The margin by which simpo wants the chosen answer's reward to lead.",
        check=at_least(0),
        effects=Effect.REFUSES_RESUME,
        tasks=("dpo",),
        losses=("simpo",),
    )
    dpop_lambda: float = key(
        50.0,
        "The weight of dpop's penalty on a chosen answer that has become less likely.",
        check=at_least(0),
        effects=Effect.REFUSES_RESUME,
        tasks=("dpo",),
        losses=("dpop",),
    )
    reference_free: bool = key(
        False,
        "Use the model's log-probabilities as they are, with no reference.",
        effects=Effect.REFUSES_RESUME,
        tasks=("dpo",),
    )
    max_pair_length: int | None = key(
        None,
        "The most tokens of a prompt and both its answers together.",
        check=at_least(4),
        effects=Effect.TOKENIZING,
        tasks=("dpo",),
    )
    desirable_weight: float = key(
        1.0, "The weight of a desirable row's loss.", check=at_least(0), effects=Effect.REFUSES_RESUME, tasks=("kto",)
    )
    undesirable_weight: float = key(
        1.0,
        "The weight of an undesirable row's loss.",
        check=at_least(0),
        effects=Effect.REFUSES_RESUME,
        tasks=("kto",),
    )

    def uses_reference(self, loss: str) -> bool:
        return not self.reference_free and loss not in _ALWAYS_REFERENCE_FREE

    def sft_weight(self, loss: str) -> float:
        return 1.0 if loss == "orpo" else self.sft_loss_ratio

    def check_for_loss(self, loss: str, label_smoothing: float) -> None:
        """Refuses what leaves the loss without meaning. PaddleNLP's configs set keys of other losses, so those pass."""
        if self.reference_free and loss not in _MAY_BE_REFERENCE_FREE:
            raise UserError(
                f"loss_type={loss} measures each answer against its reference. Remove reference_free, or choose one "
                f"of {', '.join(_MAY_BE_REFERENCE_FREE)}."
            )
        if not (self.pref_loss_ratio or self.sft_weight(loss)):
            raise UserError("pref_loss_ratio and sft_loss_ratio are both 0, so nothing would be learnt. Raise one.")
        if not (self.desirable_weight or self.undesirable_weight):
            raise UserError(
                "desirable_weight and undesirable_weight are both 0, so nothing would be learnt. Raise one."
            )
        if label_smoothing >= 0.5 and loss in _SMOOTHED:
            raise UserError(
                f"label_smoothing is {label_smoothing}, and from 0.5 on the chosen answer is no longer preferred. "
                "Lower it."
            )
        keys = own_keys(PreferenceSettings)
        idle = [each.name for each in keys if each.losses and loss not in each.losses and each.is_set(self)]
        if label_smoothing and loss not in _SMOOTHED:
            idle.append("label_smoothing")
        for name in idle:
            notice(f"{name} has no effect on the {loss} loss.")
        if loss in _ODDS_RATIO and self.is_set("beta"):
            notice(f"beta only scales the logged rewards of the {loss} loss. Its weight is pref_loss_ratio.")
        if loss == "orpo" and self.sft_loss_ratio not in (0, 1):
            notice("sft_loss_ratio is 1 with loss_type=orpo. For another weight, set loss_type=or.")


def loss_name(task: str, loss_type: str | None) -> str:
    return "kto" if task == "kto" else loss_type or "sigmoid"


def refuse_lockstep_modes(args: object, task: str) -> None:
    """A pipeline runs a loss of its own, and the others need every rank to run batches of one shape at one time."""
    mode = model_parallel_mode(args)
    is_sliced = getattr(args, "sequence_parallel", False)
    if getattr(args, "pipeline_parallel_degree", 1) > 1 or (
        mode and {"stage2", "stage3"} & set(sharding_options(args))
    ):
        raise UserError(
            f"task={task} does not run with pipeline parallelism or the fleet's sharding stages 2 and 3, and this run "
            f"has {mode}. Use data parallelism, tensor parallelism, sharding=stage1, or sharding=stage2 alone."
        )
    if is_sliced:
        raise UserError(f"task={task} does not run with sequence_parallel, which needs rows of one length. Remove it.")
