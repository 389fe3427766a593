"""The stores of several sources, read as one."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain

import numpy as np

from paddle_trainers.data.io.cache import RowStore, digest


class JoinedStore(RowStore):
    """The first source's rows, then the second's, and so on. Nothing is copied, so a new mix tokenises nothing."""

    def __init__(self, stores: Mapping[str, RowStore]) -> None:
        self.names = list(stores)
        self._stores = list(stores.values())
        self.starts = [0, *accumulate(map(len, self._stores))]  # each source's first row, and then the end
        names = dict.fromkeys(chain.from_iterable(store.facts for store in self._stores))
        facts = {name: [store.facts[name] for store in self._stores if name in store.facts] for name in names}
        self.facts = {name: _joined_fact(values) for name, values in facts.items()}

    def __len__(self) -> int:
        return self.starts[-1]

    def row(self, column: str, index: int) -> np.ndarray:
        source = bisect_right(self.starts, index) - 1
        return self._stores[source].row(column, index - self.starts[source])

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([store.column(name) for store in self._stores])

    def lengths(self, column: str) -> np.ndarray:
        return np.concatenate([store.lengths(column) for store in self._stores])

    def content_digest(self, columns: Iterable[str]) -> str:
        names = list(columns)
        return digest([store.content_digest(names) for store in self._stores])


def _joined_fact(values: Sequence[object]) -> object:
    """True if it is for any source, and the largest of numbers. Of any other fact, the first source's."""
    numbers = [value for value in values if isinstance(value, int | float)]
    return max(numbers) if numbers else values[0]
