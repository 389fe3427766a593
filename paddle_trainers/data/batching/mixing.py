"""How often the rows of several sources come in an epoch, and which rows of an evaluation are whose."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from paddle_trainers.data.io.cache import RowStore
from paddle_trainers.data.io.joined import JoinedStore
from paddle_trainers.errors import UserError

# An epoch may be as long as the larger of these.
MAX_EPOCH_ROWS = 10_000_000
MAX_EPOCH_GROWTH = 10


@runtime_checkable
class StoredRows(Protocol):
    """A dataset of some rows of a store."""

    @property
    def store(self) -> RowStore: ...

    @property
    def rows(self) -> np.ndarray: ...

    def __len__(self) -> int: ...


def epoch_sizes(sizes: Sequence[int], weights: Sequence[float | None]) -> list[int]:
    """Each source's rows in the shortest epoch that has every row, and in which their shares are the weights."""
    if all(weight is None for weight in weights):
        return list(sizes)
    shares = [1.0 if weight is None else weight for weight in weights]
    scale = max(size / share for size, share in zip(sizes, shares, strict=True))
    total = scale * sum(shares)
    if total > max(MAX_EPOCH_ROWS, MAX_EPOCH_GROWTH * sum(sizes)):
        raise UserError(
            f"At these weights an epoch has {total:.3g} rows, most of them repeats, and the limit is "
            f"{MAX_EPOCH_ROWS:,}. Bring the weights nearer to the sources' sizes, or set max_train_samples."
        )
    return [round(scale * share) for share in shares]


def mixed_rows(sources: Sequence[np.ndarray], sizes: Sequence[int], seed: int) -> np.ndarray:
    """That many of each source's rows, shuffled. No row of a source comes twice more than another."""
    random = np.random.RandomState(seed % 2**32)  # whose stream is frozen, as a resumed run needs
    drawn = [np.resize(random.permutation(rows), size) for rows, size in zip(sources, sizes, strict=True)]
    return random.permutation(np.concatenate(drawn))


def source_ranges(dataset: object) -> dict[str, range]:
    """Which items are each source's, if the dataset has one source after another, as dev and test of a mix do."""
    if not isinstance(dataset, StoredRows) or not isinstance(dataset.store, JoinedStore):
        return {}
    if len(dataset) != len(dataset.rows) or (np.diff(dataset.rows) <= 0).any():
        return {}
    edges = np.searchsorted(dataset.rows, dataset.store.starts).tolist()
    return {name: range(edges[index], edges[index + 1]) for index, name in enumerate(dataset.store.names)}
