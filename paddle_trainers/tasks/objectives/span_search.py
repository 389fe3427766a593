"""From the start and end logits of a question's windows to its answer. Imports no Paddle."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddle_trainers.data.labelled.tokenizing import ContextWindows

CANDIDATES = 20  # How many of a window's best starts are paired with as many of its best ends.


class AnswerSpan(NamedTuple):
    """Characters of the context. `null_score` is what the model gives to there being no answer."""

    start: int
    end: int
    score: float
    null_score: float


def max_context_windows(places: Sequence[Sequence[int]], token_count: int) -> np.ndarray:
    """For each token of the context, the window that shows most on its shorter side. A longer window wins a tie."""
    most_context = np.full(token_count, -1.0)
    best_window = np.zeros(token_count, int)
    for window, (_, first_token, count) in enumerate(places):
        to_the_left = np.arange(count)
        to_the_right = count - 1 - to_the_left
        context = np.minimum(to_the_left, to_the_right) + 0.01 * count
        better = np.flatnonzero(context > most_context[first_token : first_token + count])
        most_context[first_token + better] = context[better]
        best_window[first_token + better] = window
    return best_window


def best_span(logits: Sequence[np.ndarray], windows: ContextWindows, max_length: int, null_position: int) -> AnswerSpan:
    """`logits` is [length, 2] for each window. An answer starts in the window where that token has most context."""
    offsets = windows["offsets"]
    best_window = max_context_windows(windows["places"], len(offsets))
    null_score = float(min(window_logits[null_position].sum() for window_logits in logits))
    spans = []
    for window, (position, first_token, count) in enumerate(windows["places"]):
        allowed_starts = np.flatnonzero(best_window[first_token : first_token + count] == window)
        if len(allowed_starts):
            start, end, score = _best_in_window(logits[window][position : position + count], allowed_starts, max_length)
            spans.append(AnswerSpan(offsets[first_token + start][0], offsets[first_token + end][1], score, null_score))
    return max(spans, key=lambda span: span.score)


def _best_in_window(logits: np.ndarray, allowed_starts: np.ndarray, max_length: int) -> tuple[int, int, float]:
    """The first token, the last token and the score."""
    start_logits, end_logits = logits.T
    starts = allowed_starts[_highest(start_logits[allowed_starts])]
    ends = np.union1d(_highest(end_logits), starts)  # With each start as an end too, some pair is always valid.
    lengths = ends - starts[:, None] + 1
    is_valid = (lengths >= 1) & (lengths <= max_length)
    scores = np.where(is_valid, start_logits[starts, None] + end_logits[ends], -np.inf)
    row, column = np.unravel_index(scores.argmax(), scores.shape)
    return int(starts[row]), int(ends[column]), float(scores[row, column])


def _highest(logits: np.ndarray) -> np.ndarray:
    return np.argsort(-logits, kind="stable")[:CANDIDATES]
