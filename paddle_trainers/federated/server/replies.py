"""Reads the clients' replies, of which the server trusts nothing. Each function raises Rejected. Imports no Paddle."""

from dataclasses import dataclass

import numpy as np

from paddle_trainers.console import printable
from paddle_trainers.federated.messages import Arrays, Message, Rejected, Scores, as_group, check_arrays

_MOST_SCORES = 100
_LARGEST_SCORE = 1e305


@dataclass(frozen=True)
class ClientUpdate:
    delta: Arrays  # the shared parameters after the round, less those before it
    examples: int
    scores: Scores


def read_update(reply: Message, model: Arrays, most_examples: int) -> ClientUpdate:
    """`model` is what the client was sent."""
    check_arrays(reply.arrays, {name: array.shape for name, array in as_group("delta", model).items()})
    examples = reply.values.get("examples")
    if type(examples) is not int or not 1 <= examples <= most_examples:
        raise Rejected(f"its examples must be a whole number from 1 to {most_examples}")
    return ClientUpdate(reply.group("delta"), examples, read_scores(reply))


def read_scores(reply: Message) -> Scores:
    scores = reply.values.get("scores")
    if not isinstance(scores, dict) or len(scores) > _MOST_SCORES:
        raise Rejected("it lacks scores")
    for name, value in scores.items():
        is_finite = type(value) in (int, float) and abs(value) < _LARGEST_SCORE
        if not (is_finite and name.isidentifier()):
            raise Rejected(f"its score {printable(name[:80])} is not a finite number under a plain name")
    return scores


def read_states(reply: Message, rows: int, most_positions: int, width: int) -> np.ndarray | None:
    """The encoder's states of the client's first rows, at a length of its choice. None if no rows were asked for."""
    if not rows:
        check_arrays(reply.arrays, {})
        return None
    shape = np.shape(reply.arrays.get("states", ()))
    has_valid_length = len(shape) == 3 and 1 <= shape[1] <= most_positions
    length = shape[1] if has_valid_length else 1
    check_arrays(reply.arrays, {"states": (rows, length, width)})
    return reply.arrays["states"]


def read_vectors(reply: Message, rows: int, width: int) -> np.ndarray:
    check_arrays(reply.arrays, {"vectors": (rows, width)})
    return reply.arrays["vectors"]
