"""Finds tokens that a model has a row for, and never saw in pretraining.

Such a token was only ever a wrong answer, as were all the others like it, so their rows of the head end up pointing
the same way. No change to the layers below can then make one of them more likely than the rest. An embedding's row
that was never an input has decayed to nothing, unless it is tied to the head.
"""

from collections.abc import Collection

import numpy as np

from paddle_trainers.adapters.token_rows import frozen_tables, token_rows_of
from paddle_trainers.adapters.vocabulary import HEAD, table_rows
from paddle_trainers.framework import nn

_TWIN_COSINE = 0.98  # the rows of SmolLM2's and GPT-2's trained tokens stay below this
_EMPTY_SHARE = 0.05  # of the median row's length
_ROWS_AT_ONCE = 4096


def untrained_rows(table: np.ndarray, ids: Collection[int]) -> set[int]:
    """Those of `ids` whose row in [tokens, width] is next to nothing, or points the same way as another."""
    if not ids:
        return set()
    wanted = np.array(sorted(ids))
    rows = table[wanted].astype(np.float32)
    lengths = np.linalg.norm(rows, axis=1)
    directions = rows / np.maximum(lengths, 1e-30)[:, None]
    alike = np.zeros(len(wanted), np.int64)
    all_lengths = []
    for start in range(0, len(table), _ROWS_AT_ONCE):
        others = table[start : start + _ROWS_AT_ONCE].astype(np.float32)
        other_lengths = np.linalg.norm(others, axis=1)
        alike += (directions @ others.T > _TWIN_COSINE * other_lengths).sum(axis=1)
        all_lengths.append(other_lengths)
    is_empty = lengths < _EMPTY_SHARE * np.median(np.concatenate(all_lengths))
    has_twin = alike > 1  # each row is like itself
    return set(wanted[is_empty | has_twin].tolist())


def untrained_tokens(model: nn.Layer, inputs: Collection[int], targets: Collection[int]) -> list[int]:
    """The `inputs` that the embedding never learnt and the `targets` that the head never did, unless they train now."""
    found: set[int] = set()
    with_rows = token_rows_of(model)
    for path, layer in frozen_tables(model).items():
        ids = set(targets if path == HEAD else inputs) - set(with_rows[path].ids if path in with_rows else ())
        found |= untrained_rows(table_rows(path, layer), ids)
    return sorted(found)
