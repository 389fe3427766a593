"""The inputs and labels of Assign's two tasks, masked-LM and denoising. Imports no Paddle.

The draws come from NumPy's global generator, which each step seeds from its own number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.federated.vocabulary import Vocabulary

MLM_PROBABILITY = 0.15
DENOISE_FRACTION = 0.3
MEAN_SPAN_LENGTH = 3


class InputAndLabels(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray


def framed_text(ids: ArrayLike, vocabulary: Vocabulary) -> np.ndarray:
    """A row's input as framed sentences, cut to the model's positions. The end token always stays."""
    text = vocabulary.framed(vocabulary.sentences(np.asarray(ids)))
    without_end = text[:-1]
    return np.append(without_end[: vocabulary.positions - 1], vocabulary.end)


def mask_tokens(texts: Sequence[np.ndarray], vocabulary: Vocabulary) -> list[InputAndLabels]:
    """Of the picked tokens 80% become the mask, 10% a random token, and 10% stay. The labels are the picked tokens."""
    ids = np.concatenate(texts)
    pick_draws = np.where(vocabulary.is_text[ids], np.random.random(len(ids)), np.inf)
    picked = pick_draws < MLM_PROBABILITY
    picked[pick_draws.argmin()] = True  # so that no batch is without a label

    replace_draws = np.random.random(len(ids))
    random_tokens = np.random.choice(np.flatnonzero(vocabulary.is_text), len(ids))
    inputs = np.where(picked & (replace_draws < 0.9), random_tokens, ids)
    inputs = np.where(picked & (replace_draws < 0.8), vocabulary.mask, inputs)
    labels = np.where(picked, ids, IGNORE_INDEX)

    cuts = np.cumsum([len(text) for text in texts])[:-1]
    return list(map(InputAndLabels, np.split(inputs, cuts), np.split(labels, cuts)))


def _shuffle_sentences(text: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    inner = text[1:-1]
    parts = np.split(inner, np.flatnonzero(inner == vocabulary.separator))
    sentences = [part[part != vocabulary.separator] for part in parts]
    order = np.random.permutation(len(sentences))
    return vocabulary.framed([sentences[index] for index in order])


def _draw_spans(is_text: np.ndarray, row_ends: np.ndarray) -> np.ndarray:
    """Which tokens to hide, in spans of Poisson length. A span stays within its row and spares special tokens."""
    hidden = np.zeros(len(is_text), bool)
    candidates = np.flatnonzero(is_text)
    while hidden.sum() < DENOISE_FRACTION * len(candidates):
        start = np.random.choice(candidates)
        row_end = row_ends[np.searchsorted(row_ends, start, side="right")]
        end = min(start + np.random.poisson(MEAN_SPAN_LENGTH), row_end)
        hidden[start:end] = is_text[start:end]
    return hidden


def add_noise(texts: Sequence[np.ndarray], vocabulary: Vocabulary) -> list[InputAndLabels]:
    """Shuffles each text's sentences, and puts one mask in place of each hidden span.

    The labels are the whole text after its begin token.
    """
    shuffled = [_shuffle_sentences(text, vocabulary) for text in texts]
    ids = np.concatenate(shuffled)
    row_ends = np.cumsum([len(text) for text in shuffled])
    hidden = _draw_spans(vocabulary.is_text[ids], row_ends)
    continues_span = hidden & np.roll(hidden, 1)

    masked_rows = np.split(np.where(hidden, vocabulary.mask, ids), row_ends[:-1])
    kept_by_row = np.split(~continues_span, row_ends[:-1])
    return [
        InputAndLabels(row[kept], text[1:]) for row, kept, text in zip(masked_rows, kept_by_row, texts, strict=True)
    ]
