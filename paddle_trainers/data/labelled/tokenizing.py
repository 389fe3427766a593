"""A task's rows as token sequences, cut or windowed to fit the model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from paddle_trainers.config.tasks import PAIR_FIELDS
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.labelled.records import TaskRow
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError


@dataclass(frozen=True)
class TaskLayout:
    """Everything but the files and the tokenizer that decides a row's tokens."""

    task: str
    max_length: int
    pair_template: str | None = None  # for a causal model; an encoder's tokenizer joins two texts itself
    doc_stride: int = 128
    label_separator: str | None = None


class Tokens(NamedTuple):
    """One input of the model. `parts` has, for each of its texts, the positions of that text's tokens."""

    ids: np.ndarray
    types: np.ndarray
    parts: list[np.ndarray]
    offsets: np.ndarray  # the characters of each token of the last text

    @property
    def frame(self) -> int:
        """How many tokens belong to no text."""
        return len(self.ids) - sum(map(len, self.parts))

    def keeping(self, *kept: slice) -> "Tokens":
        """With only a slice of each text."""
        stays = np.ones(len(self.ids), bool)
        for part, some in zip(self.parts, kept, strict=True):
            stays[part], stays[part[some]] = False, True
        moved = stays.cumsum() - 1
        parts = [moved[part[some]] for part, some in zip(self.parts, kept, strict=True)]
        return Tokens(self.ids[stays], self.types[stays], parts, self.offsets[kept[-1]])


class EncodedRow(NamedTuple):
    sequences: list[Tokens]
    cut: bool
    positions: list[list[int]] | None = None  # of the answer in each window; -1 where the window lacks it
    windows: dict[str, Any] | None = None  # what turns a span of tokens back into text


class RowTokenizer:
    def __init__(self, layout: TaskLayout, codec: TextTokenizer) -> None:
        self.layout, self.codec = layout, codec

    def _inputs(self, row: TaskRow) -> list[tuple[str, ...]]:
        if self.layout.task == "embedding":
            return [(text,) for text in (row.first, *row.others)]
        return [(row.first, other) for other in row.others] or [(row.first,)]

    def _filled(self, pair: tuple[str, ...]) -> tuple[str, list[tuple[int, int]]]:
        """The template with the two texts in it, and where each stands."""
        text, places = "", {}
        for piece in re.split(f"({'|'.join(map(re.escape, PAIR_FIELDS))})", self.layout.pair_template or ""):
            start, text = len(text), text + dict(zip(PAIR_FIELDS, pair, strict=True)).get(piece, piece)
            places[piece] = start, len(text)
        return text, [places[name] for name in PAIR_FIELDS]

    def tokenize(self, rows: Sequence[TaskRow]) -> list[list[Tokens]]:
        """Each row's inputs, at their whole length."""
        inputs = [self._inputs(row) for row in rows]
        flat = [texts for row in inputs for texts in row]
        joined = {texts: self._filled(texts) for texts in flat if texts[1:] and self.layout.pair_template}
        texts = list(dict.fromkeys(text for x in flat for text in (joined[x][:1] if x in joined else x)))
        encoded = dict(zip(texts, self.codec.encode_with_offsets(texts), strict=True))

        def tokens(texts: tuple[str, ...]) -> Tokens:
            pieces = [encoded[text] for text in (joined[texts][:1] if texts in joined else texts)]
            whole = self.codec.backend.post_process(*pieces)
            own = np.flatnonzero(np.array(whole.special_tokens_mask) == 0)
            ids, types, offsets = np.array(whole.ids), np.array(whole.type_ids), np.array(pieces[-1].offsets, int)
            if texts not in joined:
                return Tokens(ids, types, np.split(own, [len(pieces[0])])[: len(pieces)], offsets.reshape(-1, 2))
            first, second = ((offsets[:, 1] > start) & (offsets[:, 0] < end) for start, end in joined[texts][1])
            within = (offsets[second] - joined[texts][1][1][0]).clip(0, len(texts[1]))
            return Tokens(ids, types, [own[first & ~second], own[second]], within)

        return [list(map(tokens, row)) for row in inputs]

    def _room(self, tokens: Tokens) -> int:
        if not all(map(len, tokens.parts)):
            raise RowError("the tokenizer makes no token of one of its texts")
        if (room := self.layout.max_length - tokens.frame) < len(tokens.parts):
            raise UserError(
                f"max_length is {self.layout.max_length}, and the special tokens and the template take {tokens.frame}, "
                "which leaves no room for text. Raise max_length."
            )
        return room

    def _cut(self, tokens: Tokens) -> Tokens:
        """The longer text loses its end first; then both do."""
        room, lengths = self._room(tokens), list(map(len, tokens.parts))
        if sum(lengths) <= room:
            return tokens
        if len(lengths) == 1:
            return tokens.keeping(slice(room))
        shorter = min(*lengths, room // 2)
        first = shorter if lengths[0] <= lengths[1] else room - shorter
        return tokens.keeping(slice(first), slice(room - first))

    def fit(self, row: TaskRow, inputs: list[Tokens]) -> EncodedRow:
        if row.shape == "question":
            return self._windows(row, inputs[0])
        return EncodedRow(list(map(self._cut, inputs)), any(len(x.ids) > self.layout.max_length for x in inputs))

    def _windows(self, row: TaskRow, whole: Tokens) -> EncodedRow:
        if self.layout.pair_template:  # a causal model says "no answer" at a last token, which has seen the window
            whole = whole._replace(ids=np.append(whole.ids, self.codec.eos_id), types=np.append(whole.types, 0))
        room, (asked, length) = self._room(whole), map(len, whole.parts)
        question = min(asked, max(room // 2, room - length))
        size = room - question
        step = min(size, self.layout.doc_stride)
        starts = range(0, max(length - size, 0) + step, step)
        windows = [whole.keeping(slice(question), slice(start, start + size)) for start in starts]
        positions = [[-1, -1] for _ in windows]
        if row.answer:
            covered = np.flatnonzero((whole.offsets[:, 1] > row.answer[0]) & (whole.offsets[:, 0] < row.answer[1]))
            if not len(covered):
                raise RowError("the tokenizer makes no token of its answer")
            for pair, start, window in zip(positions, starts, windows, strict=True):
                if start <= covered[0] and covered[-1] < start + size:
                    pair[:] = window.parts[1][covered[[0, -1]] - start].tolist()
        places = [[int(x.parts[1][0]), start, len(x.parts[1])] for start, x in zip(starts, windows, strict=True)]
        decoding = {"context": row.others[0], "offsets": whole.offsets.tolist(), "places": places}
        return EncodedRow(windows, question < asked, positions, decoding)
