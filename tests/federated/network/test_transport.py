"""The transport's deadlines, on a scripted grid."""

import io
import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from paddle_trainers.federated.messages import Message, Rejected
from paddle_trainers.federated.network.app_dir import FLOWER_OFFLINE

os.environ.update(FLOWER_OFFLINE)
flower = pytest.importorskip("paddle_trainers.federated.network.transport", exc_type=ModuleNotFoundError)


class ScriptedGrid:
    """`nodes` has the name that each node answers with. One in `silent` keeps its answers until it is taken out."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.silent = set()
        self.uploads = {}  # of the nodes that have begun to answer: Flower blocks until the event
        self.pending = {}
        self.pushed = []

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        (message,) = messages
        self.pushed.append(message)
        self.pending[str(len(self.pushed))] = message
        return [str(len(self.pushed))]

    def pull_messages(self, numbers):
        for number in numbers:
            node = self.pending[number].node
            if node in self.uploads:
                self.uploads[node].wait(5)
            if node not in self.silent:
                values = {**flower.from_records(self.pending.pop(number).content).values, "client": self.nodes[node]}
                metadata = SimpleNamespace(src_node_id=node, reply_to_message_id=number)
                yield SimpleNamespace(metadata=metadata, has_error=bool, content=flower.to_records(Message(values)))


@pytest.fixture
def connected(monkeypatch):
    monkeypatch.setattr(flower, "POLL_SECONDS", 0)
    monkeypatch.setattr(
        flower, "FlowerMessage", lambda content, node, kind, ttl: SimpleNamespace(content=content, node=node)
    )

    def connected(nodes, owners=None):
        clock = iter(range(10**6))
        monkeypatch.setattr(flower, "time", SimpleNamespace(monotonic=clock.__next__, sleep=time.sleep))
        grid = ScriptedGrid(nodes)
        transport = flower.FlowerTransport(grid, ["a", "b"], owners or {}, join_timeout=50, round_timeout=50)
        return grid, transport, transport.greet(Message({"action": "describe"}))

    return connected


def ask(transport, number):
    replies = transport.exchange(dict.fromkeys("ab", Message({"action": "train", "round": number})))
    return [reply if isinstance(reply, str) else reply.values["round"] for reply in replies.values()]


def test_a_late_client_costs_one_deadline_and_its_late_answer_is_not_taken(connected):
    grid, transport, _ = connected({1: "a", 2: "b"})
    grid.silent.add(2)
    assert ask(transport, 1) == [1, "it did not answer within round_timeout, 50 s"]
    assert ask(transport, 2) == [2, "it is not connected"]
    grid.silent.clear()
    assert ask(transport, 3) == [3, 3]
    assert not grid.pending
    del grid.nodes[1]
    assert ask(transport, 4) == ["it is not connected", 4]


def test_a_reply_that_is_stuck_half_way_holds_up_neither_the_deadline_nor_other_replies(connected):
    grid, transport, _ = connected({1: "a", 2: "b"})
    grid.uploads[1] = threading.Event()
    assert ask(transport, 1) == ["it did not answer within round_timeout, 50 s", 1]
    assert ask(transport, 2) == ["it is not connected", 2]
    grid.uploads.pop(1).set()
    transport.greet(Message({"action": "describe"}))  # waits until the client is back
    assert ask(transport, 3) == [3, 3]


def test_an_authenticated_node_serves_only_the_client_of_its_key(connected, capsys):
    _, _, greetings = connected({1: "a", 2: "a", 3: "c"}, owners={1: "a", 2: "b"})
    assert isinstance(greetings["a"], Message)
    assert "did not join within join_timeout" in greetings["b"]
    said = capsys.readouterr().out
    assert said.count("Node 2 cannot join as 'a'") == said.count("Node 3 cannot join as 'c'") == 1


def test_messages_are_plain_values_and_arrays_never_pickles():
    sent = Message(
        {"a": [1, None]}, {"x/a.b": np.float32([[1, 2]]), "none": np.zeros((0, 3, 2), "f"), "ids": np.arange(3)}
    )
    records = flower.to_records(sent)
    got = flower.from_records(records)
    assert got.values == sent.values
    assert all(np.array_equal(got.arrays[name], x) for name, x in sent.arrays.items())
    stream = io.BytesIO()
    np.save(stream, np.array([{}], object), allow_pickle=True)
    records["arrays"]["ids"] = flower.Array("int64", (1,), "numpy.ndarray", stream.getvalue())
    with pytest.raises(Rejected, match="not plain values and arrays"):
        flower.from_records(records)
