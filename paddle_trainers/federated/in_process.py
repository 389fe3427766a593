"""A whole federation in one process."""

import json
from collections.abc import Callable, Mapping

from paddle_trainers.federated.client.handler import Client
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import Message, Replies
from paddle_trainers.federated.server.run import run_federation


class InProcessTransport:
    """Calls each client in turn. Their errors are this machine's, so they stop the run."""

    def __init__(self, handlers: Mapping[str, Callable[[Message], Message]]) -> None:
        self.handlers = handlers

    def greet(self, request: Message) -> Replies:
        return self.exchange(dict.fromkeys(self.handlers, request))

    def exchange(self, requests: Mapping[str, Message]) -> Replies:
        replies: Replies = {}
        for name, request in requests.items():
            reply = self.handlers[name](_as_sent(request))
            replies[name] = _as_sent(reply)
        return replies


def _as_sent(message: Message) -> Message:
    """With its values as they would arrive over a network."""
    return Message(json.loads(json.dumps(message.values)), message.arrays)


def run_in_process(federation: Federation) -> None:
    handlers = {name: Client(federation, name).handle for name in federation.clients}
    run_federation(federation, InProcessTransport(handlers))
