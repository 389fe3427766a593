"""`--listen` and `--connect`: starts Flower's SuperLink with our server, or a SuperNode with one client."""

import json
import re
import signal
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import psutil

from paddle_trainers.checkpoint import folder
from paddle_trainers.config.federated import RunSettings
from paddle_trainers.console import notice, printable, say
from paddle_trainers.errors import UserError
from paddle_trainers.federated.client.handler import Client
from paddle_trainers.federated.federation import Federation, about
from paddle_trainers.federated.network.app_dir import AppDir
from paddle_trainers.storage import write_text

_APP = """[project]
name = "paddle-trainers-federation"
version = "1.0.0"
description = "Names the apps of the installed paddle-trainers"
license = "Apache-2.0"
dependencies = []

[tool.flwr.app]
publisher = "paddle-trainers"

[tool.flwr.app.components]
serverapp = "paddle_trainers.federated.network.flower:server_app"
clientapp = "paddle_trainers.federated.network.flower:client_app"
"""
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_START_SECONDS, _TICK = 600, 0.2


def _address(key: str, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise UserError(f"{key} must be HOST:PORT, such as 127.0.0.1:8000, not {text!r}.")
    return host.strip("[]"), int(port)


def _file(key: str, path: str | None) -> str:
    if not path:
        raise UserError(f"TLS needs {key}. Set it, or set insecure to go without TLS on a network that you trust.")
    if not (found := Path(path).expanduser()).is_file():
        raise UserError(f"{key} is {path}, and there is no such file. Check the path.")
    return str(found.resolve())


def _check(run: RunSettings) -> None:
    secrets = ("tls_ca", "tls_certificate", "tls_key", "node_keys", "node_key")
    for key in secrets if run.insecure else ():
        if getattr(run, key):
            raise UserError(f"{key} needs TLS, and insecure turns that off. Remove one.")
    if find_spec("flwr") is None:
        raise UserError(
            "Running across machines needs Flower, and Python 3.11 or newer. Install paddle-trainers[federated]."
        )


def link_command(federation: Federation) -> list[str]:
    run, (host, port) = federation.run, _address("listen", str(federation.run.listen))
    command = ["flower-superlink", "--host", host, "--port", str(port), "--disable-runtime-dependency-installation"]
    if run.insecure:
        return [*command, "--insecure"]
    for flag, key in (("certfile", "tls_certificate"), ("keyfile", "tls_key"), ("ca-certfile", "tls_ca")):
        command += [f"--ssl-{flag}", _file(key, getattr(run, key))]
    if run.node_keys is None:
        return command
    for name in sorted(run.node_keys.keys() ^ federation.clients.keys()):
        raise UserError(f"node_keys needs a key for each client and no other, which is not so for {name!r}.")
    for name, path in run.node_keys.items():
        _file(f"node_keys of {name}", path)
    return [*command, "--enable-supernode-auth"]


def node_command(run: RunSettings) -> list[str]:
    """Beside its connection to the server, a SuperNode listens for its own app on a free port of the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        own = ["--host", "127.0.0.1", "--port", str(probe.getsockname()[1])]
    command = ["flower-supernode", "--superlink", str(run.connect), *own]
    if run.insecure:
        return [*command, "--insecure"]
    command += ["--root-certificates", _file("tls_ca", run.tls_ca)] if run.tls_ca else []
    return command + (["--auth-supernode-private-key", _file("node_key", run.node_key)] if run.node_key else [])


def _answers(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, timeout=5).close()
    except OSError:
        return False
    return True


def _check_certificate(run: RunSettings, address: tuple[str, int]) -> None:
    """Flower would only try again and again."""
    if run.insecure:
        return
    try:
        context = ssl.create_default_context(cafile=run.tls_ca and _file("tls_ca", run.tls_ca))
        with socket.create_connection(address, timeout=60) as plain:
            context.wrap_socket(plain, server_hostname=address[0]).close()
    except ssl.SSLError as error:
        raise UserError(
            f"No trusted TLS connection to {address[0]} can be made ({error}). Check tls_ca, that the server's "
            "certificate names this address, and that insecure is the same on both sides."
        ) from error
    except OSError:  # the server has just gone, which the caller will see
        pass


@contextmanager
def _session(federation: Federation, name: str) -> Iterator[tuple[AppDir, Path]]:
    """The workplace and Flower's log. SIGTERM unwinds, so that no process is left behind."""
    logs = Path(federation.run.output_dir) / "flower" / name
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with folder.exclusive(logs), AppDir.made_for(federation) as place:
            yield place, logs / "flower.log"
    finally:
        signal.signal(signal.SIGTERM, before)


def _last_words(log: Path) -> str:
    """Flower's last error, or else the end of its log."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", log.read_bytes()[-20_000:].decode("utf-8", "replace"))
    lines = [printable(line.strip())[:300] for line in text.splitlines() if line.strip()]
    start = max((number for number, line in enumerate(lines) if line.startswith("ERROR")), default=-3)
    return f"{log} says: {' '.join(lines[start:][:3])}"


def _flwr(place: AppDir, what: str, *words: str) -> dict[str, object]:
    command = ["flwr", *words, "link", "--format", "json"]
    done = subprocess.run(command, env=place.environment(), capture_output=True, text=True)
    try:
        result = json.loads(done.stdout)
    except ValueError:
        result = {"error-message": (done.stdout + done.stderr)[-500:]}
    if not result.get("success"):
        raise UserError(f"Flower could not {what}: {str(result.get('error-message')).strip()}")
    return result


def _submit(place: AppDir, run: RunSettings, host: str, port: int) -> None:
    trust = "insecure = true" if run.insecure else f"root-certificates = {json.dumps(_file('tls_ca', run.tls_ca))}"
    address = json.dumps(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    write_text(
        place.folder / "home/config.toml",
        f'[superlink]\ndefault = "link"\n[superlink.link]\naddress = {address}\n{trust}\n',
    )
    write_text(place.folder / "app/pyproject.toml", _APP)
    owners = {}
    for name, path in (run.node_keys or {}).items():
        node = _flwr(place, f"register the key of {name}", "supernode", "register", _file("node_keys", path))
        owners[str(node["node-id"])] = name
    place.note("owners", owners)
    _flwr(place, "start the run", "run", str(place.folder / "app"))


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def serve(federation: Federation) -> int:
    run, (host, port) = federation.run, _address("listen", str(federation.run.listen))
    _check(run)
    command, host = link_command(federation), _ANY_ADDRESS.get(host, host)
    if _answers((host, port)):
        raise UserError(f"Something already listens at {run.listen}. Stop it, or choose another port.")
    with _session(federation, "_server") as (place, log), place.running(command, log) as link:
        deadline = time.monotonic() + _START_SECONDS
        while not _answers((host, port)):
            if link.poll() is not None or time.monotonic() > deadline:
                raise UserError(f"Flower's SuperLink did not start at {run.listen}. {_last_words(log)}")
            time.sleep(_TICK)
        _check_certificate(run, (host, port))
        _submit(place, run, host, port)
        say(f"Listening at {run.listen}.")
        while True:
            started = place.read("started")
            alive = link.poll() is None and (_is_alive(started["pid"]) if started else time.monotonic() < deadline)
            outcome = place.read("outcome")
            place.show_news()
            if outcome:
                raise UserError(outcome["error"])
            if outcome is not None:
                return 0
            if not alive:
                raise UserError(f"The server's process has ended. Run the command again to resume. {_last_words(log)}")
            time.sleep(_TICK)


def join(federation: Federation) -> int:
    """Ends once the client has done its last work and the server has gone. Until then it reconnects."""
    run, address = federation.run, _address("connect", str(federation.run.connect))
    _check(run)
    node_command(run)
    with about(name := str(run.client)):
        Client(federation, name).describe()
    with _session(federation, name) as (place, log):
        say(f"Waiting for the server at {run.connect}.")
        for attempt in count(1):
            while not _answers(address):
                time.sleep(5 * _TICK)
            _check_certificate(run, address)
            with place.running(node_command(run), log) as node:
                while node.poll() is None and not (place.read("outcome") is not None and not _answers(address)):
                    place.show_news()
                    time.sleep(5 * _TICK)
            place.show_news()
            if place.read("outcome") is not None and not _answers(address):
                break
            if attempt % 5 == 0:  # a server that is starting refuses a node until it has registered its key
                notice(f"The node has stopped {attempt} times, and is started again. {_last_words(log)}")
            time.sleep(min(5 * attempt, 60))
    say(f"The run has ended. This client's results are in {run.output_dir}.")
    return 0
