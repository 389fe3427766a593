"""A task's rows as token sequences, cut or windowed to fit the model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np
from tokenizers import Encoding

from paddle_trainers.config.tasks import PAIR_FIELDS
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.labelled.records import TaskRow
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError

_PAIR_FIELD = re.compile(f"({'|'.join(map(re.escape, PAIR_FIELDS))})")

Texts = tuple[str, ...]  # the one or two texts that make one input of the model


@dataclass(frozen=True)
class TaskLayout:
    """Everything but the files and the tokenizer that decides a row's tokens."""

    task: str
    max_length: int
    pair_template: str | None = None  # for a causal model; an encoder's tokenizer joins two texts itself
    doc_stride: int = 128
    label_separator: str | None = None


class TokenSequence(NamedTuple):
    """One input of the model. `parts` has, for each of its texts, the positions of that text's tokens."""

    ids: np.ndarray
    types: np.ndarray
    parts: list[np.ndarray]
    offsets: np.ndarray  # the characters of each token of the last text

    @property
    def frame_length(self) -> int:
        """How many tokens belong to no text."""
        return len(self.ids) - sum(map(len, self.parts))

    def keeping(self, *slices: slice) -> "TokenSequence":
        """With only a slice of each text."""
        kept_parts = [part[kept] for part, kept in zip(self.parts, slices, strict=True)]
        stays = np.ones(len(self.ids), bool)
        for part, kept_part in zip(self.parts, kept_parts, strict=True):
            stays[part] = False
            stays[kept_part] = True
        new_position = stays.cumsum() - 1
        parts = [new_position[part] for part in kept_parts]
        return TokenSequence(self.ids[stays], self.types[stays], parts, self.offsets[slices[-1]])


class ContextWindows(TypedDict):
    """What turns a span of a question's tokens back into text."""

    context: str
    offsets: list[list[int]]  # the characters of each token of the whole context
    places: list[list[int]]  # of each window: the position of its context, that one's first token, and its length


class EncodedRow(NamedTuple):
    sequences: list[TokenSequence]
    cut: bool
    answer_positions: Sequence[tuple[int, int]] = ()  # first and last, in each window; -1 where the window lacks it
    windows: ContextWindows | None = None


class _FilledTemplate(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # the characters of the first text and of the second


class RowTokenizer:
    """`tokenize` many rows at once, then `fit` each to the model."""

    def __init__(self, layout: TaskLayout, tokenizer: TextTokenizer) -> None:
        self.layout = layout
        self.tokenizer = tokenizer

    def tokenize(self, rows: Sequence[TaskRow]) -> list[list[TokenSequence]]:
        """Each row's inputs, at their whole length. A text that many rows share is tokenised once."""
        row_inputs = [self._inputs(row) for row in rows]
        filled: dict[Texts, _FilledTemplate] = {}
        wanted: list[str] = []
        for inputs in row_inputs:
            for texts in inputs:
                if self.layout.pair_template and len(texts) == 2:
                    filled[texts] = _fill(self.layout.pair_template, texts)
                    wanted.append(filled[texts].text)
                else:
                    wanted.extend(texts)
        distinct = list(dict.fromkeys(wanted))
        encodings = dict(zip(distinct, self.tokenizer.encode_with_offsets(distinct), strict=True))

        def sequence(texts: Texts) -> TokenSequence:
            if texts in filled:
                return self._from_template(encodings[filled[texts].text], filled[texts])
            return self._joined([encodings[text] for text in texts])

        return [[sequence(texts) for texts in inputs] for inputs in row_inputs]

    def fit(self, row: TaskRow, inputs: list[TokenSequence]) -> EncodedRow:
        if row.form == "question":
            return self._windows(row, inputs[0])
        too_long = any(len(sequence.ids) > self.layout.max_length for sequence in inputs)
        return EncodedRow([self._cut(sequence) for sequence in inputs], too_long)

    def _inputs(self, row: TaskRow) -> list[Texts]:
        if self.layout.task == "embedding":
            return [(text,) for text in (row.first, *row.others)]
        if not row.others:
            return [(row.first,)]
        return [(row.first, other) for other in row.others]

    def _joined(self, encodings: Sequence[Encoding]) -> TokenSequence:
        """One text or two, among the tokenizer's own special tokens."""
        whole = self.tokenizer.backend.post_process(*encodings)
        positions = np.flatnonzero(np.array(whole.special_tokens_mask) == 0)
        first_length = len(encodings[0])
        parts = [positions[:first_length], positions[first_length:]]
        offsets = np.array(encodings[-1].offsets, int).reshape(-1, 2)
        return TokenSequence(np.array(whole.ids), np.array(whole.type_ids), parts[: len(encodings)], offsets)

    def _from_template(self, encoding: Encoding, filled: _FilledTemplate) -> TokenSequence:
        """Two texts in one. A token that touches both belongs to the second."""
        whole = self._joined([encoding])
        positions = whole.parts[0]
        in_first = _overlapping(whole.offsets, filled.spans[0])
        in_second = _overlapping(whole.offsets, filled.spans[1])
        start, end = filled.spans[1]
        offsets = (whole.offsets[in_second] - start).clip(0, end - start)
        return TokenSequence(whole.ids, whole.types, [positions[in_first & ~in_second], positions[in_second]], offsets)

    def _room(self, sequence: TokenSequence) -> int:
        """How many tokens the texts may have together."""
        if not all(map(len, sequence.parts)):
            raise RowError("the tokenizer makes no token of one of its texts")
        room = self.layout.max_length - sequence.frame_length
        if room < len(sequence.parts):
            raise UserError(
                f"max_length is {self.layout.max_length}, and the special tokens and the template take "
                f"{sequence.frame_length}, which leaves no room for text. Raise max_length."
            )
        return room

    def _cut(self, sequence: TokenSequence) -> TokenSequence:
        """The longer text loses its end first; then both do."""
        room = self._room(sequence)
        lengths = [len(part) for part in sequence.parts]
        if sum(lengths) <= room:
            return sequence
        if len(lengths) == 1:
            return sequence.keeping(slice(room))
        shorter = min(*lengths, room // 2)
        first_length = shorter if lengths[0] <= lengths[1] else room - shorter
        return sequence.keeping(slice(first_length), slice(room - first_length))

    def _windows(self, row: TaskRow, whole: TokenSequence) -> EncodedRow:
        """The question beside each window of its context."""
        if self.layout.pair_template:  # a causal model says "no answer" at a last token, which has seen the window
            whole = whole._replace(ids=np.append(whole.ids, self.tokenizer.eos_id), types=np.append(whole.types, 0))
        room = self._room(whole)
        question_length = len(whole.parts[0])
        context_length = len(whole.parts[1])
        question_kept = min(question_length, max(room // 2, room - context_length))
        size = room - question_kept
        step = min(size, self.layout.doc_stride)
        starts = range(0, max(context_length - size, 0) + step, step)
        answer = _answer_tokens(whole, row.answer) if row.answer else None

        windows = []
        answer_positions = []
        places = []
        for start in starts:
            window = whole.keeping(slice(question_kept), slice(start, start + size))
            context = window.parts[1]
            windows.append(window)
            places.append([int(context[0]), start, len(context)])
            if answer and start <= answer[0] and answer[1] < start + size:
                answer_positions.append((int(context[answer[0] - start]), int(context[answer[1] - start])))
            else:
                answer_positions.append((-1, -1))
        decoding = ContextWindows(context=row.others[0], offsets=whole.offsets.tolist(), places=places)
        return EncodedRow(windows, question_kept < question_length, answer_positions, decoding)


def _fill(template: str, texts: Texts) -> _FilledTemplate:
    values = dict(zip(PAIR_FIELDS, texts, strict=True))
    text = ""
    spans = {}
    for piece in _PAIR_FIELD.split(template):
        start = len(text)
        text += values.get(piece, piece)
        spans[piece] = (start, len(text))
    return _FilledTemplate(text, [spans[name] for name in PAIR_FIELDS])


def _overlapping(offsets: np.ndarray, span: tuple[int, int]) -> np.ndarray:
    """Which tokens have a character inside `span`."""
    start, end = span
    return (offsets[:, 1] > start) & (offsets[:, 0] < end)


def _answer_tokens(whole: TokenSequence, answer: tuple[int, int]) -> tuple[int, int]:
    """The answer's first and last token, counted within the context."""
    covered = np.flatnonzero(_overlapping(whole.offsets, answer))
    if not len(covered):
        raise RowError("the tokenizer makes no token of its answer")
    return int(covered[0]), int(covered[-1])
