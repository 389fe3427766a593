"""The keys and values of the text so far, allocated once."""

from typing import Any

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Cursor


class KVCache:
    """Each prompt has `beams` slots, and starts in the first. `cursor` points at each row's newest token."""

    def __init__(self, layers: int, width: int, dtype: Any, lengths: np.ndarray, new_tokens: int, beams: int) -> None:
        capacity, self._beams, self._lengths = int(lengths.max()) + new_tokens, beams, lengths
        self.layers = [paddle.empty([len(lengths) * beams * capacity, width], dtype) for _ in range(layers)]
        self.cursor = Cursor(np.arange(len(lengths)) * beams, lengths - 1, capacity)
        self._has_prompt = np.arange(len(lengths) * beams) % beams == 0

    @property
    def owners(self) -> np.ndarray:
        """The prompt of each row."""
        return self.cursor.slots // self._beams

    def follow(self, rows: np.ndarray) -> Cursor:
        """Moves on to the next token of these rows.

        A row's first continuation keeps its slot. Each further one takes a slot that another beam of the same prompt
        has left, so only what follows the prompt has to be copied.
        """
        slots, positions, capacity = self.cursor.slots[rows], self.cursor.positions[rows] + 1, self.cursor.capacity
        taken, seen, sources, targets = set(slots.tolist()), set(), [], []
        for row, slot in enumerate(slots.tolist()):
            if slot in seen:
                prompt = slot // self._beams
                slots[row] = free = min(set(range(prompt * self._beams, (prompt + 1) * self._beams)) - taken)
                steps = np.arange(self._lengths[prompt] if self._has_prompt[free] else 0, positions[row])
                sources.append(slot * capacity + steps)
                targets.append(free * capacity + steps)
                taken.add(free)
                self._has_prompt[free] = True
            seen.add(slot)
        if sources:
            source, target = (paddle.to_tensor(np.concatenate(places)) for places in (sources, targets))
            for layer in self.layers:
                paddle.scatter_(layer, target, paddle.gather(layer, source))
        self.cursor = Cursor(slots, positions, capacity)
        return self.cursor
