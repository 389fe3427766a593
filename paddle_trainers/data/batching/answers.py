"""Batches of prompts with two answers each. A row is two sequences, which lie one after the other in the batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paddle_trainers.data.batching.batches import (
    IGNORE_INDEX,
    Batch,
    Collator,
    TokenRow,
    as_array,
    check_shifted,
    real_positions,
)
from paddle_trainers.errors import UserError

PAIR_FIELDS = ("prompt_ids", "chosen_ids", "rejected_ids")
# `other_ids` is another row's answer, from which KTO estimates how far the model has drifted.
UNPAIRED_FIELDS = ("prompt_ids", "completion_ids", "other_ids")
DESIRABLE = "label"


class Answer(NamedTuple):
    """A prompt and an answer as the model reads them. Position t of `labels` holds token t + 1, or -100."""

    input_ids: np.ndarray
    labels: np.ndarray

    @classmethod
    def after(cls, prompt: np.ndarray, answer: np.ndarray) -> "Answer":
        labels = np.concatenate([np.full(len(prompt) - 1, IGNORE_INDEX), answer])
        return cls(np.concatenate([prompt, answer[:-1]]), labels)

    @property
    def scored_tokens(self) -> int:
        return int((self.labels != IGNORE_INDEX).sum())


AnswerRow = Sequence[Answer]


def common_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    """How many tokens both begin with."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differing[0]) if len(differing) else length


def token_field(row: object, name: str) -> np.ndarray:
    """Refuses a row that lacks these token ids."""
    if not isinstance(row, Mapping) or name not in row:
        found = f"has {', '.join(map(str, row))}" if isinstance(row, Mapping) else f"is a {type(row).__name__}"
        raise UserError(
            f"A row needs {name}, and this one {found}. DPO takes the token ids {', '.join(PAIR_FIELDS)}, and KTO "
            f"takes prompt_ids, completion_ids and a {DESIRABLE}. Rows of text go in a list or a file."
        )
    ids = as_array(row[name])
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
        raise UserError(f"A row's {name} must be a list of one or more token ids, not {row[name]!r:.60}.")
    return ids.astype(np.int64)


@dataclass(frozen=True)
class PairCollator:
    """Each row's chosen sequence, and then its rejected one."""

    pad_id: int

    def __call__(self, rows: Sequence[TokenRow]) -> dict[str, np.ndarray]:
        answers = []
        for row in rows:
            prompt, chosen, rejected = (token_field(row, name) for name in PAIR_FIELDS)
            answers += [Answer.after(prompt, chosen), Answer.after(prompt, rejected)]
        return padded_answers(answers, self.pad_id)


@dataclass(frozen=True)
class UnpairedCollator:
    """Each row's own sequence, and then its prompt with another's answer, which is cut to fit `max_length`."""

    pad_id: int
    max_length: int | None = None

    def __call__(self, rows: Sequence[TokenRow]) -> dict[str, np.ndarray]:
        answers = []
        for row in rows:
            prompt, own, other = (token_field(row, name) for name in UNPAIRED_FIELDS)
            room = max(self.max_length - len(prompt), 1) if self.max_length else None
            answers += [Answer.after(prompt, own), Answer.after(prompt, other[:room])]
            if row.get(DESIRABLE) not in (0, 1):
                raise UserError(f"A row's {DESIRABLE} must be true or false, not {row.get(DESIRABLE)!r:.60}.")
        return {**padded_answers(answers, self.pad_id), DESIRABLE: np.array([bool(row[DESIRABLE]) for row in rows])}


def padded_answers(answers: Sequence[Answer], pad_id: int) -> dict[str, np.ndarray]:
    return Collator(pad_id)([answer._asdict() for answer in answers])


def answer_rows(batch: Batch) -> list[AnswerRow]:
    """The batch without its padding. Refuses one that does not hold two answers a row."""
    ids = as_array(batch.get("input_ids", ())).astype(np.int64)
    labels = as_array(batch.get("labels", ())).astype(np.int64)
    has_pairs = ids.ndim == 2 and ids.shape == labels.shape and len(ids) % 2 == 0
    if not (has_pairs and (labels != IGNORE_INDEX).any(axis=1).all()):
        raise UserError(
            "A batch needs input_ids and shifted labels of shape [2 x rows, length], with each row's two answers one "
            "after the other, and a label in each. Check the collator, or pass none."
        )
    check_shifted(ids, labels)
    answers = [Answer(ids[index, real], labels[index, real]) for index, real in enumerate(real_positions(batch))]
    return list(zip(answers[::2], answers[1::2], strict=True))
