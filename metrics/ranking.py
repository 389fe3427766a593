"""Scores of one query's ranking."""

from collections.abc import Sequence

import numpy as np


def ranking_scores(scores: Sequence[float], relevant: Sequence[int]) -> dict[str, float]:
    """`mrr` and `ndcg`, with no cut-off, for labels of 1 and 0. A positive ranks below a negative that ties."""
    best_first = np.lexsort((relevant, -np.asarray(scores)))
    ranks = 1 + np.flatnonzero(np.asarray(relevant)[best_first])
    ideal_ranks = 1 + np.arange(len(ranks))
    return {"mrr": float(1 / ranks[0]), "ndcg": _discounted_gain(ranks) / _discounted_gain(ideal_ranks)}


def _discounted_gain(ranks: np.ndarray) -> float:
    return float((1 / np.log2(ranks + 1)).sum())
