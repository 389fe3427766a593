"""The keys and values of the text so far, allocated once."""

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import CacheCursor


class KVCache:
    """For each layer, a tensor of [slots x capacity, kv_width]. A slot holds one sequence, with an entry a token.

    Each prompt has `num_beams` slots, and starts in the first. `cursor` points at each row's newest token.
    """

    def __init__(
        self,
        num_layers: int,
        kv_width: int,
        dtype: str | paddle.dtype,
        prompt_lengths: np.ndarray,
        max_new_tokens: int,
        num_beams: int,
    ) -> None:
        capacity = int(prompt_lengths.max()) + max_new_tokens
        num_slots = len(prompt_lengths) * num_beams
        self.layers = [paddle.empty([num_slots * capacity, kv_width], dtype) for _ in range(num_layers)]
        self.cursor = CacheCursor(np.arange(0, num_slots, num_beams), prompt_lengths - 1, capacity)
        self._num_beams = num_beams
        self._prompt_lengths = prompt_lengths
        self._holds_prompt = np.arange(num_slots) % num_beams == 0

    @property
    def prompt_of_rows(self) -> np.ndarray:
        return self.cursor.slots // self._num_beams

    def advance(self, rows: np.ndarray) -> None:
        """Moves the cursor on to the next token of these rows, which are named as for `Decoder.advance`."""
        slots = self.cursor.slots[rows]
        positions = self.cursor.positions[rows] + 1
        if len(set(slots.tolist())) < len(slots):
            slots = self._fork_beams(slots, positions)
        self.cursor = CacheCursor(slots, positions, self.cursor.capacity)

    def _fork_beams(self, parents: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Gives each row a slot of its own, which holds the first `lengths` entries of its parent slot.

        A parent's first continuation keeps its slot. Each further one takes a slot that another beam of the same prompt
        has left, so mostly only what follows the prompt has to be copied.
        """
        capacity = self.cursor.capacity
        slots = parents.copy()
        in_use = set(parents.tolist())
        continued = set()
        sources = []
        targets = []
        for row, parent in enumerate(parents.tolist()):
            if parent not in continued:
                continued.add(parent)
                continue
            prompt = parent // self._num_beams
            free = min(set(range(prompt * self._num_beams, (prompt + 1) * self._num_beams)) - in_use)
            first_missing = self._prompt_lengths[prompt] if self._holds_prompt[free] else 0
            missing = np.arange(first_missing, lengths[row])
            sources.append(parent * capacity + missing)
            targets.append(free * capacity + missing)
            slots[row] = free
            in_use.add(free)
            self._holds_prompt[free] = True

        source, target = paddle.to_tensor(np.stack([np.concatenate(sources), np.concatenate(targets)])).unbind()
        for layer in self.layers:
            paddle.scatter_(layer, target, paddle.gather(layer, source))
        return slots
