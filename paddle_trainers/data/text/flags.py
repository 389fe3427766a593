"""The marks by which data says that an answer is context only, in the spellings of the usual trainers."""

import re
from collections.abc import Mapping, Sequence

from paddle_trainers.data.io.fields import as_list, is_blank
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.tokenizer.messages import Message, is_trained

# A turn's fields, each with the value that leaves the turn untrained.
TURN_FLAGS = {
    "weight": False,  # OpenAI
    "loss": False,  # ms-swift
    "loss_scale": False,
    "loss_weight": False,  # LLaMA-Factory
    "loss_mask": False,
    "step_loss_mask": False,  # slime
    "label": False,
    "train": False,  # axolotl
    "training": False,
    "trainable": False,
    "masked": True,  # torchtune
    "mask": True,
}
# axolotl's marks for spans of a turn's characters.
_SPAN_FIELDS = ("train_detail", "training_detail")
# The columns that may hold one mark for the whole row, as in KTO's data, or one an answer, as in erniekit's.
MARK_COLUMNS = ("kto_tag", *(name for name, untrained in TURN_FLAGS.items() if not untrained))

_TRUTHS = {"true": True, "false": False}
_FLAGS = {"1": True, "1.0": True, "0": False, "0.0": False, **_TRUTHS}
_GAP = re.compile(r"n/?a|nan|null|none|[-?]|#.*")
# A `label` is a topic or the like, unless it has a value such as these.
_VERDICT = re.compile(r"\[?\s*(-?[\d.]+|true|false)([\s,\]].*)?|no|bad|wrong|incorrect|rejected|undesirable")
_WAY_OUT = 'If that column means something else, set columns to {"label": ""}'


def is_marked_untrained(turn: Mapping[str, object], name: str, flags: Mapping[str, bool]) -> bool:
    if not is_blank(turn.get("weight")):
        as_flag(turn["weight"], f"{name}.weight")  # OpenAI's format has no other weights
    return any(_turn_flag(turn, field) == untrained for field, untrained in flags.items() if field in turn)


def unread_marks(turn: Mapping[str, object]) -> list[str]:
    """Remarks on the fields of a trained answer that look like marks, and cannot be followed."""
    remarks = []
    for field, value in turn.items():
        if field in TURN_FLAGS and not is_blank(value) and _turn_flag(turn, field) is None:
            marks = "true nor false" if field == "mask" else "0 nor 1"
            remarks.append(f"an answer's {field!r} is neither {marks}, so that answer is trained like any other")
        elif field in _SPAN_FIELDS and not is_blank(value):
            remarks.append(f"an answer's {field!r} is not read, so all of that answer is trained")
    return remarks


def as_flag(value: object, name: str) -> bool:
    spelling = _spelling(value)
    if spelling not in _FLAGS:
        raise RowError(f"field {name!r} must be 0 or 1, or true or false, and is {spelling[:60]!r}")
    return _FLAGS[spelling]


class MarkColumns:
    """The columns of one file that are named like marks. Those that are marks are applied; the rest get a notice.

    `chosen` is the column that the user has named as the mark. Without one, each column's first values tell.
    """

    def __init__(self, names: Sequence[str], samples: Mapping[str, Sequence[object]], chosen: str = "") -> None:
        self._names = list(dict.fromkeys([*names, chosen] if chosen else names))
        self._is_mark: dict[str, bool] = {}
        for name in self._names:
            filled = [value for value in samples.get(name, ()) if not is_blank(value)]
            if chosen or filled:
                self._is_mark[name] = name == chosen if chosen else _holds_marks(filled)
        self.notices: list[str] = []

    @property
    def used(self) -> list[str]:
        return [name for name, is_mark in self._is_mark.items() if is_mark]

    def apply(self, row: Mapping[str, object], messages: list[Message], *, predict: bool) -> None:
        """An answer is untrained if any column says so."""
        for name in self._names:
            value = row.get(name)
            if is_blank(value):
                continue
            if name not in self._is_mark:  # it was empty in the first rows
                self._is_mark[name] = _holds_marks([value])
            if self._is_mark[name]:
                _mark_answers(messages, value, name)
                if not predict and not any(map(is_trained, messages)) and not any(_as_flags(value, name)):
                    self._tell(f"rows whose {name!r} is 0 or false have no answer to learn from. {_WAY_OUT}")
            elif name != "label" or _VERDICT.fullmatch(_spelling(value)):
                self._tell(
                    f"the values of {name!r} are not read, so they leave no answer out. They may be classes, weights "
                    f'or marks. If 0 or false means "do not train", set columns to {{"label": "{name}"}}'
                )

    def _tell(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)


def _turn_flag(turn: Mapping[str, object], field: str) -> bool | None:
    """None for a value that is no mark. A `mask` of 1 hides a turn in some trainers, and keeps it in others."""
    spellings = _TRUTHS if field == "mask" else _FLAGS
    return spellings.get(_spelling(turn[field]))


def _holds_marks(values: Sequence[object]) -> bool:
    """Whether most are true, false or lists of marks. A 0, a 1 or a gap such as `n/a` could be in any column."""
    marks = 0
    others = 0
    for value in values:
        spelling = _spelling(value)
        if spelling in _TRUTHS or _is_list_of_flags(value):
            marks += 1
        elif spelling not in _FLAGS and not _GAP.fullmatch(spelling):
            others += 1
    return marks > 0 and marks >= others


def _mark_answers(messages: list[Message], value: object, name: str) -> None:
    """Applies a row's marks: one for the row, or a list with one for each answer or for each turn."""
    try:
        flags = _as_flags(value, name)
    except RowError as error:
        raise RowError(f"{error}. {_WAY_OUT}") from error
    answers = [turn for turn in messages if turn["role"] == "assistant"]
    if not _is_list(value):
        flags = flags * len(answers)
    elif len(flags) == len(messages):
        flags = [flag for flag, turn in zip(flags, messages, strict=True) if turn["role"] == "assistant"]
    elif len(flags) == len(answers) - 1 and answers[-1] == {"role": "assistant", "content": ""}:
        answers.pop()  # it is yet to be generated
    if len(flags) != len(answers):
        counts = f"{len(flags)} for {len(answers)}"
        raise RowError(f"field {name!r} must have one mark for each answer, and has {counts}. {_WAY_OUT}")
    for answer, flag in zip(answers, flags, strict=True):
        if not flag:
            answer["weight"] = 0


def _is_list(value: object) -> bool:
    """A table holds a list as JSON in a cell."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _is_list_of_flags(value: object) -> bool:
    try:
        return _is_list(value) and bool(_as_flags(value, ""))
    except RowError:
        return False


def _as_flags(value: object, name: str) -> list[bool]:
    items = as_list(value, name) if _is_list(value) else [value]
    return [as_flag(item, name) for item in items]


def _spelling(value: object) -> str:
    return str(value).strip().lower()
