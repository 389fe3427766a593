"""Which evaluation is the best one."""

from collections.abc import Mapping
from typing import Any

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import EarlyStoppingCallback

from paddle_trainers.errors import UserError, nearest


def prefers_lower(metric: str) -> bool:
    return metric.endswith(("loss", "ppl"))


def result_key(metric: str) -> str:
    return metric if metric.startswith("eval_") else f"eval_{metric}"


def unknown_metric(metric: str, known: list[str]) -> UserError:
    hint = " ROUGE and BLEU need eval_with_do_generation." if "rouge" in metric or "bleu" in metric else ""
    return UserError(
        f"metric_for_best_model is {metric!r}, but evaluation gives: {', '.join(known)}."
        f"{nearest(result_key(metric), known)}{hint}"
    )


class Patience(EarlyStoppingCallback):
    """Passes over the evaluations of other data, at which PaddleNLP's would warn that it is disabled."""

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        if result_key(args.metric_for_best_model) in metrics:
            super().on_evaluate(args, state, control, metrics, **kwargs)


def improvement(args: Any, metrics: Mapping[str, Any], best: float | None) -> float | None:
    """The watched metric's value if it beats `best`."""
    name = result_key(args.metric_for_best_model)
    if name not in metrics:
        raise unknown_metric(args.metric_for_best_model, list(metrics))
    value = float(metrics[name])
    return value if best is None or (value > best if args.greater_is_better else value < best) else None
