"""Carries our messages over Flower, and keeps track of which node serves which client. Needs the extra `federated`."""

import json
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.app import Message as FlowerMessage
from flwr.serverapp import Grid

from paddle_trainers.console import printable, say
from paddle_trainers.federated.messages import Message, Rejected, Replies

# Flower's type of message for each action. flower.py registers the client for each of them.
MESSAGE_TYPES = {
    "describe": "query.describe",
    "hand_over": "train.hand_over",
    "prepare": "train.prepare",
    "train": "train.fit",
    "evaluate": "evaluate",
}
POLL_SECONDS = 0.25  # for each awaited reply, since each is a request that the SuperLink must answer
_LONGEST_POLL_SECONDS = 5
PULL_SECONDS = 0.25  # a reply that takes longer to arrive is taken by a later poll
RETRY_SECONDS = 60
_DAY_SECONDS = 86400
OnReply = Callable[[FlowerMessage], None]


def to_records(message: Message) -> RecordDict:
    values = ConfigRecord({"json": json.dumps(message.values)})
    arrays = ArrayRecord({name: Array(array) for name, array in message.arrays.items()})
    return RecordDict({"values": values, "arrays": arrays})


def from_records(content: RecordDict) -> Message:
    """Flower reads each array as .npy, and refuses one that holds a pickle."""
    try:
        values = dict(json.loads(str(content.config_records["values"]["json"])))
        arrays = {name: array.numpy() for name, array in content.array_records["arrays"].items()}
    except (KeyError, TypeError, ValueError, EOFError, RecursionError, MemoryError) as error:
        raise Rejected("it is not plain values and arrays") from error
    return Message(values, arrays)


def _read_reply(reply: FlowerMessage) -> Message | str:
    """The client's message, or the reason why there is none."""
    if reply.has_error():
        return f"its node failed ({printable(reply.error.reason or '')[:200]})"
    try:
        message = from_records(reply.content)
    except Rejected as error:
        return f"its answer was rejected: {error}"
    if "error" in message.values:
        return f"it reports: {printable(str(message.values['error']))[:300]}"
    return message


def _start_pull(grid: Grid, message_id: str) -> Future[list[FlowerMessage]]:
    """Asks for the reply to one message, in a thread of its own.

    Once a node has begun to send its reply, Flower blocks until all of it is there, or for minutes if the node dies.
    """
    pull: Future[list[FlowerMessage]] = Future()

    def run() -> None:
        try:
            pull.set_result(list(grid.pull_messages([message_id])))
        except BaseException as error:  # raised again where the result is read
            pull.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return pull


class FlowerTransport:
    """A node serves a client once it has answered a greeting. One that misses a deadline has to answer another.

    So a dead node costs one deadline, and a slow or restarted one is asked again as soon as it is back. `owners` gives
    the client of each node id, where nodes are authenticated.
    """

    def __init__(
        self, grid: Grid, clients: list[str], owners: Mapping[int, str], *, join_timeout: float, round_timeout: float
    ) -> None:
        self.grid = grid
        self.clients = clients
        self.owners = owners
        self.join_timeout = join_timeout
        self.round_timeout = round_timeout
        self._node_of: dict[str, int] = {}  # for each client that is being served
        self._greeting = Message()
        self._descriptions: Replies = {}
        self._greet_again_at: dict[int, float] = {}  # for each node that serves no client
        self._awaited: dict[str, OnReply] = {}  # by the id of the message that was sent
        self._pulls: dict[str, Future[list[FlowerMessage]]] = {}  # those that are under way, by the same id

    def greet(self, request: Message) -> Replies:
        self._greeting = request
        say(f"Waiting for {', '.join(self.clients)}.")
        self._wait(lambda: len(self._node_of) == len(self.clients), self.join_timeout)
        missing = f"it did not join within join_timeout, {self.join_timeout:g} s"
        return {name: self._descriptions.get(name, missing) for name in self.clients}

    def exchange(self, requests: Mapping[str, Message]) -> Replies:
        online = self._poll()
        asked_nodes = dict(self._node_of)
        replies: Replies = {}

        def receive(name: str, reply: FlowerMessage) -> None:
            replies[name] = _read_reply(reply)

        def was_restarted(name: str) -> bool:
            return self._node_of.get(name) != asked_nodes[name]

        for name, request in requests.items():
            is_online = asked_nodes.get(name) in online
            if not (is_online and self._send(asked_nodes[name], request, partial(receive, name))):
                replies[name] = "it is not connected"
        self._wait(lambda: all(name in replies or was_restarted(name) for name in requests), self.round_timeout)

        for name in requests.keys() - replies.keys():
            if was_restarted(name):
                replies[name] = "its node was restarted"
            else:
                replies[name] = f"it did not answer within round_timeout, {self.round_timeout:g} s"
                del self._node_of[name]
        return {name: replies[name] for name in requests}  # a copy, which a late reply does not change

    def _send(self, node: int, request: Message, on_reply: OnReply) -> bool:
        """False if the SuperLink does not take the message."""
        lifetime = max(self.round_timeout, self.join_timeout) + _DAY_SECONDS
        message = FlowerMessage(to_records(request), node, MESSAGE_TYPES[request.values["action"]], ttl=lifetime)
        message_id = next(iter(self.grid.push_messages([message])), None)
        if not message_id:
            return False
        self._awaited[message_id] = on_reply
        return True

    def _admit(self, reply: FlowerMessage) -> None:
        """Takes a node's answer to the greeting."""
        node = reply.metadata.src_node_id
        if reply.has_error() and node not in self._greet_again_at:  # the SuperLink's word that the node is gone
            return
        description = _read_reply(reply)
        if isinstance(description, str):
            say(f"Node {node} cannot join, since {description}.")
            self._greet_again_at[node] = time.monotonic() + RETRY_SECONDS
            return
        name = description.values.get("client")
        if name not in self.clients or self.owners.get(node, name) != name:
            say(f"Node {node} cannot join as {printable(repr(name)[:80])}, which is not its client's name.")
            self._greet_again_at[node] = math.inf
            return
        previous_node = self._node_of.get(name)
        if previous_node == node:
            return
        if previous_node is not None:  # a restarted node has a new id
            self._greet_again_at[previous_node] = math.inf
        say(f"Client {name} is back." if name in self._descriptions else f"Client {name} has joined.")
        self._node_of[name] = node
        self._descriptions[name] = description
        self._greet_again_at.pop(node, None)

    def _poll(self) -> set[int]:
        """Greets the nodes that serve no client, takes the replies that have come, and returns who is online."""
        online = set(self.grid.get_node_ids())
        now = time.monotonic()
        self._greet_again_at = {node: when for node, when in self._greet_again_at.items() if node in online}
        for node in online - set(self._node_of.values()):
            if now >= self._greet_again_at.get(node, now):
                self._greet_again_at[node] = now + self.round_timeout
                self._send(node, self._greeting, self._admit)
        self._take_replies()
        return online

    def _take_replies(self) -> None:
        started = {sent: _start_pull(self.grid, sent) for sent in self._awaited if sent not in self._pulls}
        self._pulls |= started
        wait(started.values(), PULL_SECONDS)
        for sent in [sent for sent, pull in self._pulls.items() if pull.done()]:
            for reply in self._pulls.pop(sent).result():
                on_reply = self._awaited.pop(reply.metadata.reply_to_message_id, None)
                if on_reply:
                    on_reply(reply)

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline:
            time.sleep(min(POLL_SECONDS * max(len(self._awaited), 1), _LONGEST_POLL_SECONDS))
            self._poll()
