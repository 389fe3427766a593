"""Scores of one query's ranking."""

from collections.abc import Sequence

import numpy as np


def ranking_scores(scores: Sequence[float], relevant: Sequence[int]) -> dict[str, float]:
    """`mrr` and `ndcg`, with no cut-off, for labels of 1 and 0. A positive ranks below a negative that ties."""
    ranks = 1 + np.flatnonzero(np.asarray(relevant)[np.lexsort((relevant, -np.asarray(scores)))])
    ideal = 1 + np.arange(len(ranks))
    return {"mrr": float(1 / ranks[0]), "ndcg": float((1 / np.log2(ranks + 1)).sum() / (1 / np.log2(ideal + 1)).sum())}
