"""A user's own scores, of what an evaluation predicted for each row. Imports no Paddle."""

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeAlias

from paddle_trainers.errors import UserError
from paddle_trainers.tasks.records import OutputRecord, Scorer

# From the predictions and their references to scores by name. What those are depends on the task.
MetricFunction: TypeAlias = Callable[[list[Any], list[Any]], Mapping[str, float]]

# The fields of a task's records that hold the prediction and the reference.
_FIELDS = {
    "causal_lm": ("output", "tgt"),
    "seq2seq": ("output", "tgt"),
    "classification": ("prediction", "label"),
    "span_qa": ("prediction", "answers"),
}
_FORM = 'compute_metrics takes the predictions and the references, and returns scores by name, as {"exact": 0.5}'


def check_metric_function(function: MetricFunction, task: str) -> None:
    if task not in _FIELDS:
        raise UserError(f"compute_metrics is for task={' or '.join(_FIELDS)}, and the task is {task}. Remove it.")
    try:
        inspect.signature(function).bind([], [])
    except TypeError as error:
        raise UserError(f"{_FORM}. This one cannot be called so: {error}.") from None


class FunctionScorer:
    """The task's own scores, and the function's on the rows that have a reference."""

    def __init__(self, own: Scorer, function: MetricFunction, task: str) -> None:
        self._own = own
        self._function = function
        self._prediction_field, self._reference_field = _FIELDS[task]
        self._predictions: list[object] = []
        self._references: list[object] = []

    def add(self, record: OutputRecord) -> None:
        self._own.add(record)
        if record.get(self._reference_field, "") != "":
            self._predictions.append(record[self._prediction_field])
            self._references.append(record[self._reference_field])

    def result(self) -> dict[str, float]:
        if not self._references:
            return self._own.result()
        return self._own.result() | _checked(self._function(self._predictions, self._references))


def _checked(scores: object) -> dict[str, float]:
    if not isinstance(scores, Mapping):
        raise UserError(f"{_FORM}. This one returned {scores!r:.100}.")
    for name, value in scores.items():
        if not isinstance(value, Real) or not math.isfinite(value):
            raise UserError(f"compute_metrics gave {value!r:.100} for {name!r}. Each score must be a finite number.")
    named = {str(name).removeprefix("eval_"): float(value) for name, value in scores.items()}
    for name in named.keys() & {"loss", "ppl"}:
        raise UserError(f"compute_metrics gave a score named {name!r}, which would replace the run's own. Rename it.")
    return named
