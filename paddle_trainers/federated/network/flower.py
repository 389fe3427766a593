"""The server and a client as Flower apps. Needs the extra `federated`; Paddle is imported only where a model runs."""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.app import Message as FlowerMessage
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from paddle_trainers.console import printable, say
from paddle_trainers.errors import UserError
from paddle_trainers.federated.client.handler import Client
from paddle_trainers.federated.messages import Message, Rejected
from paddle_trainers.federated.network.app_dir import AppDir
from paddle_trainers.federated.run import Run

_TYPES = {
    "describe": "query.describe",
    "hand_over": "train.hand_over",
    "prepare": "train.prepare",
    "train": "train.fit",
    "evaluate": "evaluate",
}
POLL_SECONDS, RETRY_SECONDS = 0.25, 60
server_app = ServerApp()
client_app = ClientApp()


def to_records(message: Message) -> RecordDict:
    arrays = ArrayRecord({name: Array(array) for name, array in message.arrays.items()})
    return RecordDict({"values": ConfigRecord({"json": json.dumps(message.values)}), "arrays": arrays})


def from_records(content: RecordDict) -> Message:
    """Flower reads each array as .npy, and refuses one that holds a pickle."""
    try:
        values = dict(json.loads(str(content.config_records["values"]["json"])))
        return Message(values, {name: array.numpy() for name, array in content.array_records["arrays"].items()})
    except (KeyError, TypeError, ValueError, EOFError, RecursionError, MemoryError) as error:
        raise Rejected("it is not plain values and arrays") from error


def _opened(reply: FlowerMessage) -> Message | str:
    if reply.has_error():
        return f"its node failed ({printable(reply.error.reason or '')[:200]})"
    try:
        message = from_records(reply.content)
    except Rejected as error:
        return f"its answer was rejected: {error}"
    return f"it reports: {printable(str(message.values['error']))[:300]}" if "error" in message.values else message


class FlowerTransport:
    """A node serves a client once it has answered a greeting. One that misses a deadline has to answer another.

    So a dead node costs one deadline, and a slow or restarted one is asked again as soon as it is back. `owners` gives
    the client of each node id, where nodes are authenticated.
    """

    def __init__(self, grid: Grid, names: list[str], timeouts: tuple[float, float], owners: Mapping[int, str]) -> None:
        self.grid, self.names, self.owners = grid, names, owners
        self.join_timeout, self.round_timeout = timeouts
        self.nodes: dict[str, int] = {}
        self._greetings: dict[str, Message | str] = {}
        self._greeted: dict[int, float] = {}  # for each node that serves no client, when to greet it again
        self._awaited: dict[str, Callable[[FlowerMessage], None]] = {}
        self._greeting = Message()

    def _push(self, node: int, request: Message, on_reply: Callable[[FlowerMessage], None]) -> bool:
        lifetime = max(self.round_timeout, self.join_timeout) + 86400
        message = FlowerMessage(to_records(request), node, _TYPES[request.values["action"]], ttl=lifetime)
        if sent := next(iter(self.grid.push_messages([message])), None):
            self._awaited[sent] = on_reply
        return bool(sent)

    def _welcome(self, reply: FlowerMessage) -> None:
        node, message = reply.metadata.src_node_id, _opened(reply)
        if reply.has_error() and node not in self._greeted:  # the SuperLink's word that the node is gone
            return
        if isinstance(message, str):
            say(f"Node {node} cannot join, since {message}.")
            self._greeted[node] = time.monotonic() + RETRY_SECONDS
        elif (name := message.values.get("client")) not in self.names or self.owners.get(node, name) != name:
            say(f"Node {node} cannot join as {printable(repr(name)[:80])}, which is not its client's name.")
            self._greeted[node] = float("inf")
        elif self.nodes.get(name) != node:
            if name in self.nodes:  # a restarted node has a new id
                self._greeted[self.nodes[name]] = float("inf")
            say(f"Client {name} {'is back' if name in self._greetings else 'has joined'}.")
            self.nodes[name], self._greetings[name] = node, message
            self._greeted.pop(node, None)

    def _poll(self) -> set[int]:
        """Greets the nodes that serve no client, takes the replies that have come, and returns who is online."""
        online, now = set(self.grid.get_node_ids()), time.monotonic()
        self._greeted = {node: when for node, when in self._greeted.items() if node in online}
        for node in online - set(self.nodes.values()):
            if now >= self._greeted.get(node, now):
                self._greeted[node] = now + self.round_timeout
                self._push(node, self._greeting, self._welcome)
        for reply in self.grid.pull_messages(list(self._awaited)) if self._awaited else ():
            self._awaited.pop(reply.metadata.reply_to_message_id, lambda _: None)(reply)
        return online

    def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._poll()

    def greet(self, request: Message) -> dict[str, Message | str]:
        self._greeting = request
        say(f"Waiting for {', '.join(self.names)}.")
        self._wait(lambda: len(self.nodes) == len(self.names), self.join_timeout)
        missing = f"it did not join within join_timeout, {self.join_timeout:g} s"
        return {name: self._greetings.get(name, missing) for name in self.names}

    def exchange(self, requests: Mapping[str, Message]) -> dict[str, Message | str]:
        online, asked = self._poll(), dict(self.nodes)
        replies: dict[str, Message | str] = {}

        def receiver(name: str) -> Callable[[FlowerMessage], None]:
            return lambda reply: replies.update({name: _opened(reply)})

        for name, request in requests.items():
            if asked.get(name) not in online or not self._push(asked[name], request, receiver(name)):
                replies[name] = "it is not connected"

        def settled() -> bool:
            return all(name in replies or self.nodes.get(name) != asked[name] for name in requests)

        self._wait(settled, self.round_timeout)
        for name in requests.keys() - replies.keys():
            if self.nodes.get(name) == asked[name]:
                del self.nodes[name]
            else:
                replies[name] = "its node was restarted"
        late = f"it did not answer within round_timeout, {self.round_timeout:g} s"
        return {name: replies.get(name, late) for name in requests}


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    place = AppDir.inherited()
    place.note("started", {"pid": os.getpid()})
    federation, outcome = place.federation(), {"error": "The server failed; its traceback is above."}
    run, owners = federation.run, {int(node): name for node, name in (place.read("owners") or {}).items()}
    with place.console.open("a", buffering=1, encoding="utf-8") as out, redirect_stdout(out), redirect_stderr(out):
        try:
            timeouts = run.join_timeout, run.round_timeout
            Run(federation, FlowerTransport(grid, list(federation.clients), timeouts, owners)).run()
            outcome = {}
        except UserError as error:
            outcome = {"error": str(error)}
        except Exception:
            traceback.print_exc()
    place.note("outcome", outcome)


def answer(place: AppDir, content: RecordDict) -> Message:
    """An error's text may quote the client's rows or paths, so it is shown here and not sent."""
    federation = place.federation()
    with place.console.open("a", buffering=1, encoding="utf-8") as out, redirect_stderr(out):
        try:
            request = from_records(content)
            with Path(os.devnull).open("w") as quiet, redirect_stdout(quiet):
                reply = Client(federation, str(federation.run.client)).handle(request)
        except Exception as error:
            print(f"error: {error}" if isinstance(error, UserError) else traceback.format_exc(), file=sys.stderr)
            return Message({"error": str(error) if isinstance(error, Rejected) else "an error, shown on its machine"})
        values = request.values
        when = f"{federation.run.stage_name(values['stage'])} round {values['round']}: " if "round" in values else ""
        print(printable(f"{when}{values['action']}, {reply.size:,} bytes to the server"), file=out)
    if values.get("closing"):
        place.note("outcome", {})
    return reply


def _handle(message: FlowerMessage, context: Context) -> FlowerMessage:
    return FlowerMessage(to_records(answer(AppDir.inherited(), message.content)), reply_to=message)


for _category, _, _action in (name.partition(".") for name in _TYPES.values()):
    getattr(client_app, _category)(*filter(None, [_action]))(_handle)
