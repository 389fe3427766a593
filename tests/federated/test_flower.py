"""A real SuperLink and two SuperNodes on the loopback, and the apps that they start."""

import datetime
import ipaddress
import os
import pkgutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from paddle_trainers.cli.federate import parse
from paddle_trainers.federated.messages import PROTOCOL, Message
from paddle_trainers.federated.network import deployment
from paddle_trainers.federated.network.app_dir import FLOWER_OFFLINE, AppDir
from tests.federated.support import at, federate, final_weights, write_config
from tests.planted import files_with_secrets, secret_variables
from tests.runs import ROOT, free_port, json_lines, results

os.environ.update(FLOWER_OFFLINE)
flower = pytest.importorskip("paddle_trainers.federated.flower", exc_type=ModuleNotFoundError)


def write_certificate(folder):
    """For 127.0.0.1, and its own authority."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=federation")
    now = datetime.datetime.now(datetime.timezone.utc)
    day = datetime.timedelta(1)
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
        """With a proxy that does not answer, which Flower's processes must not use to reach each other."""
        env = {key: x for key, x in os.environ.items() if key not in FLOWER_OFFLINE and key.lower() != "no_proxy"}
        env |= secret_variables()
        env |= {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path), "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.3"}
        command = [sys.executable, "-m", "paddle_trainers", "federate", config, *flags]
        started.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            kill(process)


def test_on_flower_the_result_is_the_in_process_one_and_a_killed_node_returns(settings, tmp_path, start):
    clients = settings["clients"][::2]
    address = f"127.0.0.1:{free_port()}"
    certificate, key = write_certificate(tmp_path)
    short = {**settings, "clients": clients, "assign_rounds": 1, "assign_clusters": 1, "rounds": 2, "eval_rounds": 2}
    names = [{key: x for key, x in client.items() if key != "dataset_name_or_path"} for client in clients]
    config = write_config(short, clients=names, output_dir=tmp_path / "server", tls_ca=certificate, join_timeout=900)
    server = start(
        config, "--listen", address, "--tls_certificate", certificate, "--tls_key", key, "--round_timeout", "900"
    )

    def node(client):
        own = write_config(short, clients=[client], output_dir=tmp_path / client["name"], tls_ca=certificate)
        return start(own, "--connect", address, "--client", client["name"])

    nodes = [node(client) for client in clients]
    said = ""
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
    assert "client paint is left out of prepare" in said
    assert "Client paint is back." in said
    assert [process.wait(120) for process in nodes] == [0, 0]
    assert results(tmp_path / "server") == results(expected)
    assert results(expected)["rounds_missed"]["paint"] == 1
    assert json_lines(tmp_path / "server/metrics.jsonl") == json_lines(expected / "metrics.jsonl")
    assert final_weights(tmp_path / "paint") | final_weights(tmp_path / "writer") == final_weights(expected)
    assert (tmp_path / "writer/pred/writer.txt").exists()
    assert not (tmp_path / "server/pred").exists()
    assert files_with_secrets(tmp_path) == []


def test_the_apps_are_where_the_server_of_any_release_says():
    for name in ("server_app", "client_app"):
        reference = f"paddle_trainers.federated.flower:{name}"
        assert f'"{reference}"' in deployment.APP_PYPROJECT
        assert pkgutil.resolve_name(reference) is getattr(flower, name)


def test_a_nodes_error_stays_on_its_machine(settings, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": "what?", "context": "red", "answers": ["a secret"]}\n')
    client = {**settings["clients"][1], "dataset_name_or_path": str(tmp_path / "rows.jsonl"), "dev_fraction": 0.5}
    federation = parse([write_config(settings, clients=[client], connect="127.0.0.1:1", client="asker")])
    with AppDir.temporary(federation) as app_dir:
        replies = [
            flower.answer(app_dir, flower.to_records(Message({"protocol": PROTOCOL, "action": action, "agreed": ""})))
            for action in ("describe", "train")
        ]
        assert "a secret" in app_dir.console.read_text()
    assert [reply.values for reply in replies] == [
        {"error": "an error, shown on its machine"},
        {"error": "Client asker: its settings differ from the server's"},
    ]
