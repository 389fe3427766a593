"""Each label of a classification as a model takes it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from paddle_trainers.console import notice, printable
from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.io.records import RowError, counted, quoted
from paddle_trainers.data.labelled.numbers import as_number, plain_number
from paddle_trainers.data.labelled.problems import look_alikes
from paddle_trainers.data.labelled.records import Label
from paddle_trainers.errors import UserError

_FEWEST_NAMES = {"single_label": 2, "multi_label": 1, "regression": 0}


class LabelReader:
    """Reads one split's labels for a head of this kind."""

    def __init__(self, split: str, kind: str, labels: Sequence[Label]) -> None:
        self.split = split
        self.kind = kind
        self._labels = labels
        self._vector_width = _multi_hot_width(labels) if kind == "multi_label" else 0
        for label in labels:
            self._check(label)

    def _check(self, label: Label) -> None:
        reason = ""
        fits = self.kind == "multi_label" or not isinstance(label, list)
        if fits and self.kind == "regression":
            try:
                as_number(label, "label")
            except RowError as error:
                fits = False
                reason = f" ({error})"
        if not fits:
            raise UserError(
                printable(f"{self.split} has the label {str(label)[:80]!r}, which does not fit a {self.kind} problem")
                + f"{reason}. Correct it, or set problem_type."
            )

    def __getstate__(self) -> dict[str, object]:
        """A loader's worker converts labels one by one, and needs no copy of them all."""
        return {**vars(self), "_labels": ()}

    def plain(self, label: Label) -> Label:
        """A number, a name or a list of names, as the kind of problem has it."""
        if label is None:
            return None
        if self.kind == "regression":
            return as_number(label, "label")
        names = self._names_in(label)
        return names if self.kind == "multi_label" else names[0]

    def target(self, label: Label, numbers: Mapping[str, int]) -> int | float | np.ndarray:
        """A class's number, a vector of zeros and ones, or a score. -100 and NaN stand for no label."""
        if self.kind == "regression":
            return np.nan if label is None else as_number(label, "label")
        known = [numbers[name] for name in self._names_in(label) if name in numbers]
        if self.kind == "single_label":
            return known[0] if known else IGNORE_INDEX
        vector = np.full(len(numbers), np.nan if label is None else 0, np.float32)
        vector[known] = 1
        return vector

    def counts(self) -> Counter[str]:
        """How many rows have each name."""
        if self.kind == "regression":
            return Counter()
        return Counter(name for label in self._labels for name in self._names_in(label))

    def names(self) -> tuple[str, ...]:
        """The head's labels, if this is the training split: in order of size if all are numbers."""
        if self._vector_width:
            return tuple(str(number) for number in range(self._vector_width))
        names = sorted(self.counts())
        if all(plain_number(name) is not None for name in names):
            if self.kind == "multi_label" and not all(float(name).is_integer() for name in names):
                raise UserError(f"{self.split} has lists of fractions as labels. Regression predicts one number a row.")
            names.sort(key=float)
        if len(names) < _FEWEST_NAMES[self.kind]:
            raise UserError(f"{self.split} has only the labels [{quoted(names)}], too few to tell apart. Add rows.")
        self._report_look_alikes(names)
        return tuple(names)

    def _report_look_alikes(self, names: Sequence[str]) -> None:
        groups = look_alikes(names, _plain_name)
        if groups:
            shown = "; ".join(quoted(group, 5) for group in groups[:5])
            notice(
                f"{self.split}: these labels look alike, and each is a class of its own: {shown}. "
                "If they mean the same, spell them one way."
            )

    def report_unknown(self, known: Sequence[str]) -> None:
        known_names = set(known)
        unknown = {name: count for name, count in self.counts().items() if name not in known_names}
        if unknown:
            notice(
                f"{self.split}: {counted(len(unknown), 'label')} that the model was not trained on, used "
                f"{counted(sum(unknown.values()), 'time')}: {quoted(unknown, 10)}. The scores count these as wrong."
            )

    def _names_in(self, label: Label) -> list[str]:
        if label is None:
            return []
        if isinstance(label, str):
            return [label]
        if not isinstance(label, list):
            return [repr(label).removesuffix(".0")]
        if self._vector_width:
            return [str(number) for number, bit in enumerate(label) if bit == "1"]
        return list(dict.fromkeys(label))


def _plain_name(name: str) -> str:
    """Without what people vary by accident: case, spacing, a closing full stop, and zeros before a number."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)|[\u200b\ufeff]|\.$|^0+(?=\d)", "", folded)


def _multi_hot_width(labels: Sequence[Label]) -> int:
    """The length of the labels if they are vectors such as [0, 1, 1]; 0 if they are names or lists of names."""
    widths = set()
    for label in labels:
        if not isinstance(label, list) or not set(label) <= {"0", "1"}:
            return 0
        widths.add(len(label))
    return widths.pop() if len(widths) == 1 and min(widths) > 1 else 0
