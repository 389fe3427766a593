"""What a search needs of a model: the logits after a batch of prompts, and then after one more token a row."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from paddle_trainers.framework import paddle

Tensor: TypeAlias = paddle.Tensor
Prompts: TypeAlias = Sequence[Sequence[int]]
Nested = TypeVar("Nested")


class Decoder(Protocol):
    """Both calls return the logits of each row's next token."""

    def start(self, prompts: Prompts, max_new_tokens: int, num_beams: int = 1) -> Tensor:
        """One row a prompt, which may later branch into as many as `num_beams`."""

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        """Appends `tokens` to these `rows` of the last result, and drops the other rows.

        A row may be named more than once. The rows of one prompt stay together, in the prompts' order.
        """


def pick_rows(state: Nested, rows: np.ndarray, row_count: int) -> Nested:
    """These rows of every tensor in the nested lists and tuples of `state`. Each tensor has `row_count` rows."""
    if np.array_equal(rows, np.arange(row_count)):
        return state
    index = paddle.to_tensor(rows)
    return paddle.utils.map_structure(lambda tensor: paddle.gather(tensor, index), state)
