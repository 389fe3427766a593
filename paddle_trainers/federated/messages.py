"""What passes between the server and a client. Imports no Paddle.

The server first sends `greeting()`, which a client answers with its `ClientDescription`. Each later request has
`RequestValues`. A "group" of arrays is those whose names begin with its name and a slash.

    action      the request's groups of arrays    the reply's values    the reply's arrays
    train       weights, peers, synthetic         examples, scores      the group delta
    hand_over   weights                                                 states, if it asks for rows
    prepare     weights                                                 vectors
    evaluate    weights                           scores
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Protocol

import numpy as np

from paddle_trainers.console import printable
from paddle_trainers.errors import UserError

PROTOCOL = 1
Action = Literal["train", "hand_over", "prepare", "evaluate"]
Arrays = dict[str, np.ndarray]
Scores = dict[str, float]
# The parameters that `prepare` needs, where they are shared.
PREPARE_PREFIXES = ("decoder.", "contrast_head.")
_MOST_OUTPUTS = 100_000  # of a shared classifier, which the server builds on a client's word


class Rejected(UserError):
    """A message does not hold what it must."""


@dataclass
class Message:
    """JSON values and named arrays: all that a transport has to carry."""

    values: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    @property
    def size(self) -> int:
        """In bytes, without what a transport adds."""
        return len(json.dumps(self.values)) + sum(array.nbytes for array in self.arrays.values())

    def group(self, name: str) -> Arrays:
        prefix = f"{name}/"
        return {key.removeprefix(prefix): array for key, array in self.arrays.items() if key.startswith(prefix)}


def as_group(name: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {f"{name}/{key}": array for key, array in arrays.items()}


# By client: its reply, or the reason why there is none.
Replies = dict[str, Message | str]


class Transport(Protocol):
    def greet(self, request: Message) -> Replies:
        """Finds the clients, and sends each this request."""

    def exchange(self, requests: Mapping[str, Message]) -> Replies:
        """Sends each of these clients its own request."""


def greeting() -> Message:
    return Message({"protocol": PROTOCOL, "action": "describe"})


@dataclass(frozen=True)
class SharedClassifier:
    """What the server must know of a classifier to average it."""

    outputs: int
    labels: str  # a hash of their names

    @classmethod
    def from_json(cls, values: object) -> "SharedClassifier | None":
        if not isinstance(values, dict):
            return None
        outputs = values.get("outputs")
        if type(outputs) is not int or not 2 <= outputs <= _MOST_OUTPUTS:
            return None
        return cls(outputs, str(values.get("labels"))[:16])


@dataclass(frozen=True)
class ClientDescription:
    client: str
    identity: dict[str, Any]  # its agreed settings, and a hash of its rows as `train_data`
    train_rows: int
    tokenizer: str  # a hash
    evaluation: str | None = None  # a hash of its dev rows and of how it scores them. Release 0.1.0 sends none
    classifier: SharedClassifier | None = None  # unless that is private

    def to_message(self) -> Message:
        return Message(asdict(self))

    @classmethod
    def from_message(cls, message: Message, client: str) -> "ClientDescription":
        identity = message.values.get("identity")
        train_rows = message.values.get("train_rows")
        if not isinstance(identity, dict) or type(train_rows) is not int or train_rows < 1:
            raise UserError(f"Client {client} did not describe itself. Install the same paddle-trainers there.")
        evaluation = message.values.get("evaluation")
        return cls(
            client,
            identity,
            train_rows,
            tokenizer=str(message.values.get("tokenizer")),
            evaluation=evaluation[:16] if isinstance(evaluation, str) else None,
            classifier=SharedClassifier.from_json(message.values.get("classifier")),
        )


@dataclass(frozen=True)
class RequestValues:
    """What the server asks of one client. A field that is None is not sent."""

    action: Action
    stage: str
    round: int
    last: int  # the round of the client's last update that the server took in this stage, or 0
    agreed: str  # a hash of the settings that both sides must share
    model: str  # a hash of the starting weights
    task: str | None = None  # to train in Assign
    rows: int | None = None  # of hand_over: how many rows to encode for the synthetic set
    closing: bool | None = None  # whether this is the run's last request to the client

    def to_message(self, arrays: Arrays) -> Message:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return Message({"protocol": PROTOCOL, **given}, arrays)

    @classmethod
    def from_message(cls, message: Message) -> "RequestValues":
        names = {declared.name for declared in fields(cls)}
        try:
            values = cls(**{name: value for name, value in message.values.items() if name in names})
        except TypeError as error:
            raise Rejected("the server's request lacks a value") from error
        if type(values.round) is not int or type(values.last) is not int:  # they name folders
            raise Rejected("the rounds in the server's request are not whole numbers")
        return values


def check_arrays(arrays: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Requires just these names and shapes, as finite float32."""
    mismatched = arrays.keys() ^ shapes.keys()
    if mismatched:
        name = min(mismatched)
        raise Rejected(f"it lacks {name}" if name in shapes else f"it holds the unknown {printable(name[:80])}")
    for name, array in arrays.items():
        if array.dtype != np.float32 or array.shape != shapes[name]:
            raise Rejected(f"{name} is {array.dtype} {list(array.shape)}, and must be float32 {list(shapes[name])}")
        if not np.isfinite(array).all():
            raise Rejected(f"{name} has values that are not finite")
