"""Which evaluation is the best one."""

from collections.abc import Iterable, Mapping

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import EarlyStoppingCallback, TrainerControl, TrainerState, TrainingArguments

from paddle_trainers.errors import UserError, nearest


def prefers_lower(metric: str) -> bool:
    return metric.endswith(("loss", "ppl"))


def _result_key(metric: str) -> str:
    return metric if metric.startswith("eval_") else f"eval_{metric}"


def check_watched_metric(metric: str, available: Iterable[str]) -> None:
    """`available` are the metrics that evaluation gives, with their prefix."""
    available = list(available)
    if _result_key(metric) in available:
        return
    hint = " ROUGE and BLEU need eval_with_do_generation." if "rouge" in metric or "bleu" in metric else ""
    raise UserError(
        f"metric_for_best_model is {metric!r}, but evaluation gives: {', '.join(available)}."
        f"{nearest(_result_key(metric), available)}{hint}"
    )


def improvement(args: TrainingArguments, metrics: Mapping[str, float], best: float | None) -> float | None:
    """The watched metric's value if it beats `best`."""
    check_watched_metric(args.metric_for_best_model, metrics)
    value = float(metrics[_result_key(args.metric_for_best_model)])
    if best is None:
        return value
    is_better = value > best if args.greater_is_better else value < best
    return value if is_better else None


class Patience(EarlyStoppingCallback):
    """Passes over the evaluations of other data, at which PaddleNLP's would warn that it is disabled."""

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: dict[str, float],
        **kwargs: object,
    ) -> None:
        if _result_key(args.metric_for_best_model) in metrics:
            super().on_evaluate(args, state, control, metrics, **kwargs)
