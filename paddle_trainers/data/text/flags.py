"""The marks by which data says that an answer is context only, in the spellings of the usual trainers."""

from collections.abc import Mapping, Sequence

from paddle_trainers.data.io.fields import as_list, is_blank
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.tokenizer.messages import Message

# A turn's fields, each with the value that leaves the turn untrained.
TURN_FLAGS = {
    "weight": False,  # OpenAI
    "loss": False,  # ms-swift
    "loss_scale": False,
    "loss_weight": False,  # LLaMA-Factory
    "loss_mask": False,
    "train": False,  # axolotl
    "training": False,
    "trainable": False,
    "masked": True,  # torchtune
}
# The columns that may hold one mark for the whole row, as in KTO's data, or one an answer, as in erniekit's.
FLAG_COLUMNS = ("label", "kto_tag", "loss", "loss_weight", "loss_mask", "weight")
_SPELLINGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


def is_marked_untrained(turn: Mapping[str, object], name: str, flags: Mapping[str, bool]) -> bool:
    marks = []
    for flag, untrained in flags.items():
        if not is_blank(turn.get(flag)):
            marks.append(_as_flag(turn[flag], f"{name}.{flag}") == untrained)
    return any(marks)


def holds_flags(values: Sequence[object]) -> bool:
    """Whether these values of a column are marks, and not such things as the names of classes."""
    try:
        for value in values:
            if not is_blank(value):
                _as_flags(value, "")
    except RowError:
        return False
    return True


def mark_answers(messages: list[Message], value: object, name: str) -> None:
    """Applies a row's marks: one for the row, or a list with one for each answer or for each turn."""
    flags = _as_flags(value, name)
    answers = [turn for turn in messages if turn["role"] == "assistant"]
    if not is_list(value):
        flags = flags * len(answers)
    elif len(flags) == len(messages):
        flags = [flag for flag, turn in zip(flags, messages, strict=True) if turn["role"] == "assistant"]
    if len(flags) != len(answers):
        raise RowError(f"field {name!r} must have one mark for each answer, and has {len(flags)} for {len(answers)}")
    for answer, is_trained in zip(answers, flags, strict=True):
        if not is_trained:
            answer["weight"] = 0


def is_list(value: object) -> bool:
    """A table holds a list as JSON in a cell."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _as_flags(value: object, name: str) -> list[bool]:
    items = as_list(value, name) if is_list(value) else [value]
    return [_as_flag(item, name) for item in items]


def _as_flag(value: object, name: str) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in _SPELLINGS:
        raise RowError(f"field {name!r} must be 0 or 1, or true or false, since an answer is either trained or not")
    return _SPELLINGS[spelling]
