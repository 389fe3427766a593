"""Which problem a classification's labels pose, and each label as a model takes it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from paddle_trainers.console import notice, printable
from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.io.records import RowError, counted, quoted
from paddle_trainers.data.labelled.records import as_number
from paddle_trainers.errors import UserError


def _number(label: Any) -> float | None:
    try:
        return as_number(label, "label")
    except RowError:
        return None


def infer_problem(labels: Sequence[Any]) -> str:
    """Lists mean multi_label. A score, or numbers of which some are not whole, mean regression."""
    if any(isinstance(label, list) for label in labels):
        return "multi_label"
    numbers = [number for label in set(labels) if (number := _number(label)) is not None]
    scored = any(isinstance(label, float) for label in labels)
    fractions = len(numbers) == len(set(labels)) and not all(number.is_integer() for number in numbers)
    return "regression" if scored or fractions else "single_label"


def is_multi_hot(labels: Sequence[Any]) -> bool:
    """Whether the labels are vectors such as [0, 1, 1], and not lists of names."""
    if not labels or not all(isinstance(label, list) and set(label) <= {"0", "1"} for label in labels):
        return False
    return len(set(map(len, labels))) == 1 and len(labels[0]) > 1


class LabelReader:
    """Reads one split's labels for a head of this kind."""

    def __init__(self, split: str, kind: str, labels: Sequence[Any]) -> None:
        self.split, self.kind, self._labels = split, kind, labels
        self.multi_hot = kind == "multi_label" and is_multi_hot(labels)
        for label in labels:
            if (kind == "regression" and _number(label) is None) or (kind != "multi_label" and isinstance(label, list)):
                raise UserError(
                    printable(f"{split} has the label {str(label)[:80]!r}, which does not fit a {kind} problem. ")
                    + "Correct it, or set problem_type."
                )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_labels": ()}

    def plain(self, label: Any) -> Any:
        """A number, a name or a list of names."""
        if label is None or self.kind == "regression":
            return None if label is None else float(label)
        if self.multi_hot:
            return [str(number) for number, bit in enumerate(label) if bit == "1"]
        if isinstance(label, list):
            return list(dict.fromkeys(label))
        name = repr(label).removesuffix(".0") if isinstance(label, float) else label
        return [name] if self.kind == "multi_label" else name

    def counts(self) -> Counter[str]:
        """How many rows have each name."""
        labels = () if self.kind == "regression" else map(self.plain, self._labels)
        return Counter(name for label in labels for name in (label if isinstance(label, list) else [label]))

    def names(self) -> tuple[str, ...]:
        """The head's labels, if this is the training split: in order of size if all are numbers."""
        names: Iterable[str] = map(str, range(len(self._labels[0]))) if self.multi_hot else self.counts()
        ordered = sorted(names)
        if all((_number(name) is not None) for name in ordered):
            if self.kind == "multi_label" and not all(float(name).is_integer() for name in ordered):
                raise UserError(f"{self.split} has lists of fractions as labels. Regression predicts one number a row.")
            ordered.sort(key=float)
        if len(ordered) < {"single_label": 2, "multi_label": 1}.get(self.kind, 0):
            raise UserError(f"{self.split} has only the labels [{quoted(ordered)}], too few to tell apart. Add rows.")
        return tuple(ordered)

    def report_unknown(self, known: Sequence[str]) -> None:
        if unknown := {name: count for name, count in self.counts().items() if name not in set(known)}:
            notice(
                f"{self.split}: {counted(len(unknown), 'label')} that the model was not trained on, used "
                f"{counted(sum(unknown.values()), 'time')}: {quoted(unknown, 10)}. The scores count these as wrong."
            )

    def target(self, label: Any, numbers: dict[str, int]) -> Any:
        """A class's number, a vector of zeros and ones, or a score. -100 and NaN stand for no label."""
        label = self.plain(label)
        if self.kind == "single_label":
            return numbers.get(label, IGNORE_INDEX)
        if self.kind == "regression":
            return np.nan if label is None else label
        vector = np.full(len(numbers), np.nan if label is None else 0, np.float32)
        vector[[numbers[name] for name in label or () if name in numbers]] = 1
        return vector
