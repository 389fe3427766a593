"""Two ways to share rows out among packs of at most `capacity` tokens. Each returns the number of each row's pack."""

from bisect import bisect_left, insort
from collections.abc import Sequence

_WINDOW_ROWS = 2000


def pack_in_order(lengths: Sequence[int], capacity: int) -> list[int]:
    """A pack is closed by the first row that does not fit."""
    pack_of_row = []
    pack = 0
    used = 0
    for length in lengths:
        if used + length > capacity:
            pack += 1
            used = 0
        used += length
        pack_of_row.append(pack)
    return pack_of_row


def pack_best_fit(lengths: Sequence[int], capacity: int) -> list[int]:
    """The rows of a window go, longest first, to the fullest pack that has room."""
    pack_of_row = [0] * len(lengths)
    pack_count = 0
    for start in range(0, len(lengths), _WINDOW_ROWS):
        window = range(start, min(start + _WINDOW_ROWS, len(lengths)))
        open_packs: list[tuple[int, int]] = []  # (room left, number), fullest first
        for row in sorted(window, key=lambda row: -lengths[row]):
            fullest_with_room = bisect_left(open_packs, (lengths[row], 0))
            if fullest_with_room < len(open_packs):
                room, pack = open_packs.pop(fullest_with_room)
            else:
                room = capacity
                pack = pack_count
                pack_count += 1
            pack_of_row[row] = pack
            insort(open_packs, (room - lengths[row], pack))
    return pack_of_row
