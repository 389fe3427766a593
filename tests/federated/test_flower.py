"""A real SuperLink and two SuperNodes on the loopback; and the transport's deadlines, on a scripted grid."""

import datetime
import io
import ipaddress
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from paddle_trainers.cli.federate import parse
from paddle_trainers.cli.main import main
from paddle_trainers.federated.messages import PROTOCOL, Message, Rejected
from paddle_trainers.federated.network import deployment
from paddle_trainers.federated.network.app_dir import FLOWER_OFFLINE, AppDir
from tests.federated.support import at, federate, final_weights, write_config
from tests.runs import ROOT, free_port, json_lines, results

os.environ.update(FLOWER_OFFLINE)
flower = pytest.importorskip("paddle_trainers.federated.network.flower", exc_type=ModuleNotFoundError)


def write_certificate(folder):
    """For 127.0.0.1, and its own authority."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=federation")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    pem = serialization.Encoding.PEM
    (folder / "server.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "server.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(folder / "server.pem"), str(folder / "server.key")


def family(process):
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def kill(process):
    for member in family(process):
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)
    process.wait()


@pytest.fixture
def start(tmp_path):
    started = []

    def start(config, *flags):
        env = {key: x for key, x in os.environ.items() if key not in FLOWER_OFFLINE}
        env |= {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path), "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.3"}
        command = [sys.executable, "-m", "paddle_trainers", "federate", config, *flags]
        started.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            kill(process)


def test_on_flower_the_result_is_the_in_process_one_and_a_killed_node_returns(settings, tmp_path, start):
    clients, address, (certificate, key) = (
        settings["clients"][::2],
        f"127.0.0.1:{free_port()}",
        write_certificate(tmp_path),
    )
    short = {**settings, "clients": clients, "assign_rounds": 1, "assign_clusters": 1, "rounds": 2, "eval_rounds": 2}
    names = [{key: x for key, x in client.items() if key != "dataset_name_or_path"} for client in clients]
    config = write_config(short, clients=names, output_dir=tmp_path / "server", tls_ca=certificate, join_timeout=900)
    server = start(
        config, "--listen", address, "--tls_certificate", certificate, "--tls_key", key, "--round_timeout", "900"
    )

    def node(client):
        own = write_config(short, clients=[client], output_dir=tmp_path / client["name"], tls_ca=certificate)
        return start(own, "--connect", address, "--client", client["name"])

    nodes, said = [node(client) for client in clients], ""
    expected = federate(
        short,
        lambda name, request, _: name == "paint" and at(request, "prepare", "tune", 2) and "its node was restarted",
    ).output
    for line in server.stdout:
        said += line
        if line.startswith("contrast round 1 of 2"):
            services = [*family(server)[1:3], *family(nodes[0])[1:3]]
            assert all(FLOWER_OFFLINE.items() <= x.environ().items() for x in services)
            listening = [c.laddr.ip for x in services for c in x.net_connections() if c.status == psutil.CONN_LISTEN]
            assert listening == ["127.0.0.1"] * 2
            kill(nodes[0])
            nodes[0] = node(clients[0])
    assert server.wait() == 0, said
    assert "client paint is left out of prepare" in said and "Client paint is back." in said
    assert [process.wait(120) for process in nodes] == [0, 0]
    assert results(tmp_path / "server") == results(expected) and results(expected)["rounds_missed"]["paint"] == 1
    assert json_lines(tmp_path / "server/metrics.jsonl") == json_lines(expected / "metrics.jsonl")
    assert final_weights(tmp_path / "paint") | final_weights(tmp_path / "writer") == final_weights(expected)
    assert (tmp_path / "writer/pred/writer.txt").exists() and not (tmp_path / "server/pred").exists()


class ScriptedGrid:
    """`nodes` has the name that each node answers with. One in `silent` keeps its answers until it is taken out."""

    def __init__(self, nodes):
        self.nodes, self.silent, self.pending, self.pushed = nodes, set(), {}, []

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        (message,) = messages
        self.pushed.append(message)
        self.pending[str(len(self.pushed))] = message
        return [str(len(self.pushed))]

    def pull_messages(self, numbers):
        for number in numbers:
            if (node := self.pending[number].node) not in self.silent:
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
        transport = flower.FlowerTransport(grid := ScriptedGrid(nodes), ["a", "b"], (50, 50), owners or {})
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
    assert ask(transport, 3) == [3, 3] and not grid.pending
    del grid.nodes[1]
    assert ask(transport, 4) == ["it is not connected", 4]


def test_an_authenticated_node_serves_only_the_client_of_its_key(connected, capsys):
    _, _, greetings = connected({1: "a", 2: "a", 3: "c"}, owners={1: "a", 2: "b"})
    assert isinstance(greetings["a"], Message) and "did not join within join_timeout" in greetings["b"]
    said = capsys.readouterr().out
    assert said.count("Node 2 cannot join as 'a'") == said.count("Node 3 cannot join as 'c'") == 1


def test_messages_are_plain_values_and_arrays_never_pickles():
    sent = Message(
        {"a": [1, None]}, {"x/a.b": np.float32([[1, 2]]), "none": np.zeros((0, 3, 2), "f"), "ids": np.arange(3)}
    )
    records = flower.to_records(sent)
    got = flower.from_records(records)
    assert got.values == sent.values and all(np.array_equal(got.arrays[name], x) for name, x in sent.arrays.items())
    np.save(stream := io.BytesIO(), np.array([{}], object), allow_pickle=True)
    records["arrays"]["ids"] = flower.Array("int64", (1,), "numpy.ndarray", stream.getvalue())
    with pytest.raises(Rejected, match="not plain values and arrays"):
        flower.from_records(records)


def test_a_nodes_error_stays_on_its_machine(settings, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": "what?", "context": "red", "answers": ["a secret"]}\n')
    client = {**settings["clients"][1], "dataset_name_or_path": str(tmp_path / "rows.jsonl"), "dev_fraction": 0.5}
    federation = parse([write_config(settings, clients=[client], connect="127.0.0.1:1", client="asker")])
    with AppDir.made_for(federation) as place:
        replies = [
            flower.answer(place, flower.to_records(Message({"protocol": PROTOCOL, "action": action, "agreed": ""})))
            for action in ("describe", "train")
        ]
        assert "a secret" in place.console.read_text()
    assert [reply.values for reply in replies] == [
        {"error": "an error, shown on its machine"},
        {"error": "Client asker: its settings differ from the server's"},
    ]


def test_tls_is_the_default_and_node_keys_turn_authentication_on(settings, tmp_path, capsys):
    config, file = write_config(settings), str(tmp_path / "key")
    Path(file).touch()
    listen = [config, "--listen", f"127.0.0.1:{free_port()}"]
    assert main(["federate", *listen]) == 2 and "TLS needs tls_certificate" in capsys.readouterr().err
    listen += [
        "--tls_certificate",
        file,
        "--tls_key",
        file,
        "--tls_ca",
        file,
        "--node_keys",
        f"paint={file}",
        f"asker={file}",
    ]
    assert main(["federate", *listen]) == 2 and "not so for 'writer'" in capsys.readouterr().err
    command = deployment.link_command(parse([*listen, f"writer={file}"]))
    assert {"--enable-supernode-auth", "--disable-runtime-dependency-installation"} < set(
        command
    ) and "--insecure" not in command
    command = deployment.node_command(
        parse([config, "--connect", "127.0.0.1:1", "--client", "paint", "--node_key", file]).run
    )
    assert command[-2:] == ["--auth-supernode-private-key", file] and "--insecure" not in command
