"""Splits a batch into groups of rows, so that the activations of only one group are in memory at a time."""

import math

import numpy as np


def split_by_tokens(row_tokens: np.ndarray, limit: int | None) -> list[slice]:
    """Runs of consecutive rows, about equal in tokens. None has more than `limit`, unless it is a single row.

    `row_tokens` has each row's number of tokens. Without a limit, all the rows are one group.
    """
    ends = np.cumsum(row_tokens)
    if limit is None:
        return [slice(0, len(ends))] if len(ends) else []
    groups = []
    first_row = 0
    tokens_done = 0
    while first_row < len(ends):
        tokens_left = int(ends[-1]) - tokens_done
        groups_left = max(1, math.ceil(tokens_left / limit))
        stop_when_even = int(np.searchsorted(ends, tokens_done + tokens_left / groups_left)) + 1
        stop_when_full = int(np.searchsorted(ends, tokens_done + limit, side="right"))
        stop = max(first_row + 1, min(stop_when_even, stop_when_full))
        groups.append(slice(first_row, stop))
        first_row = stop
        tokens_done = int(ends[stop - 1])
    return groups


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each item starts when all are laid end to end, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)])
