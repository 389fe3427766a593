"""A client's rows as batches for its own task, for masked-LM and for denoising. Imports no Paddle.

The draws come from NumPy's global generator, which each step seeds from its own number.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, Collator, padded
from paddle_trainers.data.batching.sequences import TaskCollator
from paddle_trainers.federated.vocabulary import Vocabulary

NUMBER = "number"  # a row's place in its dataset, which pairs it with a synthetic row
MLM_SHARE, DENOISE_SHARE, MEAN_SPAN = 0.15, 0.3, 3
Pairs = list[tuple[np.ndarray, np.ndarray]]


@dataclass
class Numbered:
    """A dataset whose rows know their place."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self.dataset[index], NUMBER: index}


def own_text(ids: Any, vocabulary: Vocabulary) -> np.ndarray:
    """An input's sentences, with separators between them and the begin and end tokens around them."""
    text = vocabulary.framed(vocabulary.sentences(np.asarray(ids)))
    return np.append(text[:-1][: vocabulary.positions - 1], vocabulary.end)


def masked(texts: Sequence[np.ndarray], vocabulary: Vocabulary) -> Pairs:
    """Each text's input and labels. Of the picked tokens 80% become the mask, 10% a random token, and 10% stay."""
    ids = np.concatenate(texts)
    draws = np.where(vocabulary.ordinary[ids], np.random.random(len(ids)), np.inf)
    picked, fate = draws < MLM_SHARE, np.random.random(len(ids))
    picked[draws.argmin()] = True  # so that no batch is without a label
    swapped = np.where(fate < 0.9, np.random.choice(np.flatnonzero(vocabulary.ordinary), len(ids)), ids)
    inputs = np.where(picked, np.where(fate < 0.8, vocabulary.mask, swapped), ids)
    ends = np.cumsum([len(text) for text in texts])[:-1]
    return list(zip(np.split(inputs, ends), np.split(np.where(picked, ids, IGNORE_INDEX), ends), strict=True))


def noised(texts: Sequence[np.ndarray], vocabulary: Vocabulary) -> Pairs:
    """Each text with its sentences shuffled and its masked spans collapsed, and the text after its begin token."""
    shuffled = []
    for text in texts:
        inner = np.split(text[1:-1], np.flatnonzero(text[1:-1] == vocabulary.separator))
        sentences = [part[part != vocabulary.separator] for part in inner]
        shuffled.append(vocabulary.framed([sentences[i] for i in np.random.permutation(len(sentences))]))
    ids, ends = np.concatenate(shuffled), np.cumsum([len(text) for text in shuffled])
    hidden, places = np.zeros(len(ids), bool), np.flatnonzero(ordinary := vocabulary.ordinary[ids])
    while hidden.sum() < DENOISE_SHARE * len(places):
        start = np.random.choice(places)
        end = min(start + np.random.poisson(MEAN_SPAN), ends[np.searchsorted(ends, start, side="right")])
        hidden[start:end] = ordinary[start:end]
    kept = ~(hidden & np.roll(hidden, 1))
    rows = zip(np.split(np.where(hidden, vocabulary.mask, ids), ends[:-1]), np.split(kept, ends[:-1]), strict=True)
    return [(row[keep], text[1:]) for (row, keep), text in zip(rows, texts, strict=True)]


@dataclass
class ATCCollator:
    """For mlm, a label stands at its own token. For denoise and seq2seq, the labels are the decoder's target."""

    task: str
    vocabulary: Vocabulary

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        pad = self.vocabulary.codec.pad_id
        numbers = {NUMBER: np.array([row[NUMBER] for row in rows])} if NUMBER in rows[0] else {}
        if self.task in ("classification", "span_qa"):
            return TaskCollator(pad)(rows) | numbers
        if self.task == "seq2seq":
            pairs = [(row["input_ids"], self._target(np.asarray(row["labels"]))) for row in rows]
        else:
            texts = [own_text(row["input_ids"], self.vocabulary) for row in rows]
            pairs = (masked if self.task == "mlm" else noised)(texts, self.vocabulary)
        batch = Collator(pad)([{"input_ids": ids} for ids, _ in pairs])
        return batch | {"labels": padded([labels for _, labels in pairs], IGNORE_INDEX)} | numbers

    def _target(self, labels: np.ndarray) -> np.ndarray:
        """The tokenizer's [CLS] goes, and its closing [SEP] becomes the end token."""
        if labels[0] == IGNORE_INDEX:
            return labels
        text = labels[self.vocabulary.ordinary[labels]]
        return text if len(text) and self.vocabulary.ordinary[labels[-1]] else np.append(text, self.vocabulary.end)
