"""From the start and end logits of a question's windows to its answer. Imports no Paddle."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

CANDIDATES = 20  # how many of a window's best starts are paired with as many of its best ends


class Span(NamedTuple):
    """Characters of the context. `null_score` is what the model gives to there being no answer."""

    start: int
    end: int
    score: float
    null_score: float


def owners(places: Sequence[Sequence[int]], tokens: int) -> np.ndarray:
    """For each token of the context, the window that shows most on its shorter side. A longer window wins a tie."""
    best, owner = np.full(tokens, -1.0), np.zeros(tokens, int)
    for window, (_, first, count) in enumerate(places):
        steps = np.arange(count)
        context = np.minimum(steps, count - 1 - steps) + 0.01 * count
        better = first + np.flatnonzero(context > best[first : first + count])
        best[better], owner[better] = context[better - first], window
    return owner


def best_span(logits: Sequence[np.ndarray], windows: Mapping[str, Any], longest: int, null_at: int) -> Span:
    """`logits` is [length, 2] for each window.

    `windows` has the `offsets` of the context's tokens, and for each window its `places`: where the context starts in
    it, with which token, and how many it has.
    """
    offsets, places = windows["offsets"], windows["places"]
    owner, found = owners(places, len(offsets)), []
    for window, (values, (position, first, count)) in enumerate(zip(logits, places, strict=True)):
        inside = values[position : position + count]
        owned = np.flatnonzero(owner[first : first + count] == window)
        if not len(owned):
            continue
        starts = owned[np.argsort(-inside[owned, 0], kind="stable")[:CANDIDATES], None]
        # With each start as an end too, some pair is always valid.
        ends = np.union1d(np.argsort(-inside[:, 1], kind="stable")[:CANDIDATES], starts)
        scores = np.where((ends >= starts) & (ends - starts < longest), inside[starts, 0] + inside[ends, 1], -np.inf)
        i, j = np.unravel_index(scores.argmax(), scores.shape)
        found.append((offsets[first + starts[i, 0]][0], offsets[first + ends[j]][1], float(scores[i, j])))
    return Span(*max(found, key=lambda span: span[2]), float(min(values[null_at].sum() for values in logits)))
