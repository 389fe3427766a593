"""`federate --connect` up to the start of its node, against a stand-in for a SuperLink or for a proxy."""

import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from paddle_trainers.cli.main import main
from paddle_trainers.errors import UserError
from paddle_trainers.federated.network import deployment
from tests.federated.support import write_config
from tests.runs import free_port

pytest.importorskip("flwr")
STARTS = "the node would start"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(self.server.faults.pop() if self.server.faults else 200)
        self.end_headers()

    def date_time_string(self):
        return super().date_time_string(time.time() + self.server.clock_offset)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(asked=[], faults=[], clock_offset=0, address=f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def connect(settings, monkeypatch, capsys):
    """Returns what the command printed."""
    waits = iter(range(3))

    def start(*_):
        raise UserError(STARTS)

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(deployment, "running_service", start)
    monkeypatch.setattr(deployment, "time", SimpleNamespace(sleep=lambda _: next(waits)))

    def connect(address, *flags):
        assert main(["federate", write_config(settings), "--connect", address, "--client", "paint", *flags]) == 2
        return "".join(capsys.readouterr())

    return connect


@pytest.mark.parametrize(
    ("offset", "says"), [(-20, "s ahead of that of the server"), (400, "s behind that"), (-3, STARTS), (200, STARTS)]
)
def test_a_clock_that_flower_would_refuse_is_named(server, connect, offset, says):
    server.clock_offset = offset
    assert says in connect(server.address, "--insecure")


def test_a_server_is_found_through_the_proxy(server, connect, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://me:hunter2@{server.address}")
    server.faults = [502, 502]
    behind_the_proxy = f"127.0.0.2:{server.server_port}"  # nothing listens there
    said = connect(behind_the_proxy, "--insecure")
    assert server.asked == [f"http://{behind_the_proxy}/health"] * 3
    assert STARTS in said and said.count("502 Bad Gateway") == 1 and "hunter2" not in said


def test_the_loopback_is_reached_quietly_and_without_the_proxy(server, connect, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    assert STARTS in connect(server.address, "--insecure")
    assert "/health" not in caplog.text


def test_a_server_without_tls_is_named(server, connect):
    assert "No trusted TLS connection" in connect(server.address)


def test_an_address_with_a_password_is_refused_and_not_repeated(server, connect):
    said = connect(f"me:hunter2@{server.address}", "--insecure")
    assert "no user or password" in said and "hunter2" not in said
