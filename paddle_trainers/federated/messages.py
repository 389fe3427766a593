"""What passes between the server and a client, and how. Imports no Paddle."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from paddle_trainers.console import printable
from paddle_trainers.errors import UserError

PROTOCOL = 1
Arrays = dict[str, np.ndarray]


@dataclass
class Message:
    """JSON values and named arrays. A request's values have its `action`."""

    values: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    @property
    def size(self) -> int:
        """In bytes, without what a transport adds."""
        return len(json.dumps(self.values)) + sum(array.nbytes for array in self.arrays.values())

    def part(self, kind: str) -> Arrays:
        return {name.partition("/")[2]: x for name, x in self.arrays.items() if name.startswith(f"{kind}/")}


def as_part(kind: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {f"{kind}/{name}": array for name, array in arrays.items()}


class Transport(Protocol):
    """Both methods give each client's reply, or the reason why there is none."""

    def greet(self, request: Message) -> dict[str, Message | str]:
        """Finds the clients, and sends each this request."""

    def exchange(self, requests: Mapping[str, Message]) -> dict[str, Message | str]: ...


class InProcess:
    """Calls each client in turn. Their errors are this machine's, so they stop the run."""

    def __init__(self, handlers: Mapping[str, Callable[[Message], Message]]) -> None:
        self.handlers = handlers

    def greet(self, request: Message) -> dict[str, Message | str]:
        return self.exchange(dict.fromkeys(self.handlers, request))

    def exchange(self, requests: Mapping[str, Message]) -> dict[str, Message | str]:
        return {name: _as_sent(self.handlers[name](_as_sent(request))) for name, request in requests.items()}


def _as_sent(message: Message) -> Message:
    return Message(json.loads(json.dumps(message.values)), message.arrays)


class Rejected(UserError):
    """A message does not hold what it must."""


def check_arrays(arrays: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Requires just these names and shapes, as finite float32."""
    for name in sorted(arrays.keys() ^ shapes.keys()):
        raise Rejected(f"it lacks {name}" if name in shapes else f"it holds the unknown {printable(name[:80])}")
    for name, array in arrays.items():
        if (array.dtype, array.shape) != (np.float32, shapes[name]):
            raise Rejected(f"{name} is {array.dtype} {list(array.shape)}, and must be float32 {list(shapes[name])}")
        if not np.isfinite(array).all():
            raise Rejected(f"{name} has values that are not finite")


def checked_count(message: Message, name: str, most: int) -> int:
    if type(value := message.values.get(name)) is not int or not 1 <= value <= most:
        raise Rejected(f"its {name} must be a whole number from 1 to {most}")
    return value


def checked_scores(message: Message) -> dict[str, float]:
    scores = message.values.get("scores")
    if not isinstance(scores, dict) or len(scores) > 100:
        raise Rejected("it lacks scores")
    for name, value in scores.items():
        if not (name.isidentifier() and type(value) in (int, float) and abs(value) < 1e305):
            raise Rejected(f"its score {printable(name[:80])} is not a finite number under a plain name")
    return scores
