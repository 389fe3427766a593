"""Longest common subsequences without recursion, in one bit for each cell of the usual table."""

from collections import defaultdict
from collections.abc import Sequence


class SubsequenceTable:
    """Lengths of the longest common subsequences of all prefixes of two token lists.

    Row i is an integer whose bit j is 0 where the length grows from `second[:j]` to `second[:j + 1]`. One addition
    gives the next row: with U = V & (the positions of the next token), V' = (V + U) | (V - U).
    """

    def __init__(self, first: Sequence[str], second: Sequence[str]) -> None:
        self._first = first
        self._second = second
        positions: defaultdict[str, int] = defaultdict(int)
        for index, token in enumerate(second):
            positions[token] |= 1 << index
        full = (1 << len(second)) - 1
        row = full
        self._rows = [row]
        for token in first:
            matched = row & positions[token]
            row = ((row + matched) | (row - matched)) & full
            self._rows.append(row)

    def _cell(self, i: int, j: int) -> int:
        return j - (self._rows[i] & ((1 << j) - 1)).bit_count()

    def length(self) -> int:
        return self._cell(len(self._first), len(self._second))

    def distinct_tokens(self) -> set[str]:
        """The tokens of one longest subsequence. A tie shortens `second`, as in the `rouge` package."""
        tokens = set()
        i = len(self._first)
        j = len(self._second)
        while i and j:
            if self._first[i - 1] == self._second[j - 1]:
                tokens.add(self._first[i - 1])
                i -= 1
                j -= 1
            elif self._cell(i - 1, j) > self._cell(i, j - 1):
                i -= 1
            else:
                j -= 1
        return tokens
