"""What the server remembers between rounds. The fields' names are those of federation.json."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from paddle_trainers.config.federated import ASSIGN, TUNE
from paddle_trainers.federated.messages import Scores

# For each client, a list of clients.
ClientGroups = dict[str, list[str]]


@dataclass
class RoundRecord:
    """What happened in one round, by client. Bytes are sent and received by the client."""

    stage: str  # as it is shown: assign, contrast, fedavg or isolated
    round: int
    scores: dict[str, Scores] = field(default_factory=dict)
    groups: ClientGroups = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # the reason
    bytes_sent: dict[str, int] = field(default_factory=dict)
    bytes_received: dict[str, int] = field(default_factory=dict)
    task: str | None = None  # in Assign

    def scores_of(self, client: str) -> Scores:
        return self.scores.get(client, {})

    def has_trained(self, client: str) -> bool:
        return "examples" in self.scores_of(client)

    def partners_of(self, client: str) -> list[str]:
        return [name for name in self.groups.get(client, []) if name != client]


@dataclass
class ServerState:
    """With the models, all that a resumed run needs."""

    history: list[RoundRecord] = field(default_factory=list)
    # By stage and client, the round of the last update that the server took.
    last: dict[str, dict[str, int]] = field(default_factory=lambda: {ASSIGN: {}, TUNE: {}})
    handed_over: list[str] = field(default_factory=list)  # the clients that have got their Assign model
    rankings: ClientGroups = field(default_factory=dict)  # of the last round of Contrast, from the nearest client on
    groups: ClientGroups = field(default_factory=dict)  # of that round

    def to_json(self) -> dict[str, Any]:
        values = asdict(self)
        for record in values["history"]:
            if record["task"] is None:
                del record["task"]
        return values

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ServerState":
        history = [RoundRecord(**record) for record in values["history"]]
        return cls(history, values["last"], values["handed_over"], values["rankings"], values["groups"])


def total_bytes(history: Sequence[RoundRecord], client: str) -> tuple[int, int]:
    """What the client has sent, and what it has received."""
    sent = sum(record.bytes_sent[client] for record in history)
    received = sum(record.bytes_received[client] for record in history)
    return sent, received


def rounds_missed(history: Sequence[RoundRecord], client: str) -> int:
    return sum(not record.has_trained(client) for record in history)
