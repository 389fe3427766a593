"""The rows of a store as `inspect` returns them: their tokens, and their text with the marked stretches apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from paddle_trainers.data.build import RowBuilder, Split
from paddle_trainers.data.labelled.records import Form, Label
from paddle_trainers.data.labelled.store import LabelledBuilder, TaskSplit
from paddle_trainers.data.preferences.builder import PreferenceBuilder
from paddle_trainers.data.preferences.dataset import prompt_and_answers
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer


@dataclass(frozen=True)
class TokenSequence:
    """A sequence of an inspected row, after any cut.

    Attributes:
        role: "text" for a language model's row, and "input" for a labelled row. A preference has a "prompt", and
            then answers that are "chosen" and "rejected", or one that is "desirable" or "undesirable".
        tokens: The token ids.
        marked: For each token, whether it is trained, or scored in a preference, or part of a question's answer.
        pieces: The decoded text, as (text, marked) for each stretch of tokens that are marked alike.
    """

    role: str
    tokens: list[int]
    marked: list[bool]
    pieces: list[tuple[str, bool]]


@dataclass(frozen=True)
class InspectedRow:
    """A row in a model's tokens.

    A labelled row also has a `form`, which is "text", "pair", "group" or "question", and a `label`. That of a group
    is its count of positives, which come first.
    """

    sequences: list[TokenSequence]
    form: Form | None = None
    label: Label = None


def inspect_row(builder: RowBuilder, split: Split, row: int) -> InspectedRow:
    if isinstance(builder, LabelledBuilder):
        return _labelled_row(TaskSplit(split.name, split.store, split.rows), row, builder.tokenizer)
    if isinstance(builder, PreferenceBuilder):
        return _preference_row(split, row, builder.tokenizer)
    return _text_row(split, row, builder.tokenizer)


def _text_row(split: Split, row: int, tokenizer: TextTokenizer) -> InspectedRow:
    # A row's first token is never predicted.
    trained = [(max(start, 1), end) for start, end in split.store.row("trained", row).reshape(-1, 2)]
    return InspectedRow([_sequence("text", split.store.row("tokens", row), trained, tokenizer)])


def _preference_row(split: Split, row: int, tokenizer: TextTokenizer) -> InspectedRow:
    prompt, *answers = prompt_and_answers(split.store, row)
    roles = ("rejected", "chosen") if len(answers) == 2 else ("undesirable", "desirable")
    sequences = [_sequence("prompt", prompt, [], tokenizer)]
    for answer, desirable in zip(answers, split.store.row("desirable", row), strict=True):
        sequences.append(_sequence(roles[desirable], answer, [(0, len(answer))], tokenizer))
    return InspectedRow(sequences)


def _labelled_row(split: TaskSplit, row: int, tokenizer: TextTokenizer) -> InspectedRow:
    """An answer is marked in the windows that hold it."""
    answers = split.store.row("answer", row).reshape(-1, 2)
    sequences = []
    for number, tokens in enumerate(split.sequences("tokens", row)):
        spans = [(first, last + 1) for first, last in answers[number : number + 1] if first >= 0]
        sequences.append(_sequence("input", tokens, spans, tokenizer))
    return InspectedRow(sequences, split.form, split.label(row))


def _sequence(
    role: str, tokens: np.ndarray, spans: Sequence[tuple[int, int]], tokenizer: TextTokenizer
) -> TokenSequence:
    marked = np.zeros(len(tokens), bool)
    for start, end in spans:
        marked[start:end] = True
    stretches = groupby(range(len(tokens)), key=lambda position: bool(marked[position]))
    pieces = [
        (tokenizer.decode(tokens[list(positions)], special_tokens=True), is_marked)
        for is_marked, positions in stretches
    ]
    return TokenSequence(role, tokens.tolist(), marked.tolist(), pieces)
