"""`--listen` and `--connect`: starts Flower's SuperLink with our server, or a SuperNode with one client."""

import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from paddle_trainers.checkpoint import folder
from paddle_trainers.config.federated import RunSettings
from paddle_trainers.console import notice, say
from paddle_trainers.errors import UserError
from paddle_trainers.federated.client.handler import Client
from paddle_trainers.federated.federation import Federation, naming_client
from paddle_trainers.federated.network import connection, probe
from paddle_trainers.federated.network.app_dir import AppDir
from paddle_trainers.federated.network.connection import Address
from paddle_trainers.federated.network.processes import SUPERLINK_NAME, is_alive, quote_log, run_flwr, running_service
from paddle_trainers.storage import write_text

# The server sends this to each node, which may run another release. So the apps must keep their module.
APP_PYPROJECT = """[project]
name = "paddle-trainers-federation"
version = "1.0.0"
description = "Names the apps of the installed paddle-trainers"
license = "Apache-2.0"
dependencies = []

[tool.flwr.app]
publisher = "paddle-trainers"

[tool.flwr.app.components]
serverapp = "paddle_trainers.federated.flower:server_app"
clientapp = "paddle_trainers.federated.flower:client_app"
"""
_START_SECONDS = 600
_SERVER_POLL_SECONDS = 0.2
_CLIENT_POLL_SECONDS = 1.0


def serve(federation: Federation) -> None:
    run = federation.run
    address = Address.parse("listen", run.listen).from_this_machine()
    connection.check_tls_keys(run)
    _require_flower()
    command = connection.superlink_command(federation)
    if address.is_listening():
        raise UserError(f"Something already listens at {run.listen}. Stop it, or choose another port.")
    with _app_dir_and_log(federation, "_server") as (app_dir, log), running_service(command, app_dir, log) as superlink:
        start_deadline = time.monotonic() + _START_SECONDS
        while probe.why_unreachable(run, address):
            if superlink.poll() is not None or time.monotonic() > start_deadline:
                raise UserError(f"Flower's SuperLink did not start at {run.listen}. {quote_log(log)}")
            time.sleep(_SERVER_POLL_SECONDS)
        _submit_app(app_dir, run, address)
        say(f"Listening at {run.listen}.")
        _follow_server_app(app_dir, superlink, start_deadline, log)


def join(federation: Federation) -> None:
    """Ends once the client has done its last work and the server has gone. Until then it reconnects."""
    run = federation.run
    name = str(run.client)
    server = Address.parse("connect", run.connect)
    connection.check_tls_keys(run)
    _require_flower()
    connection.supernode_command(run)  # checks the files that it names
    with naming_client(name):
        Client(federation, name).describe()
    with _app_dir_and_log(federation, name) as (app_dir, log):

        def run_has_ended() -> bool:
            return app_dir.read_outcome() is not None and not probe.is_up(run, server)

        say(f"Waiting for the server at {run.connect}.")
        for attempt in count(1):
            _wait_for_server(run, server)
            with running_service(connection.supernode_command(run), app_dir, log) as supernode:
                while supernode.poll() is None and not run_has_ended():
                    app_dir.show_console()
                    time.sleep(_CLIENT_POLL_SECONDS)
            app_dir.show_console()
            if run_has_ended():
                break
            if attempt % 5 == 0:  # a server that is starting refuses a node until it has registered its key
                notice(
                    f"The node has stopped {attempt} times, and is started again. A 401 means that the server lacks "
                    f"its key, or that its clock is over 5 s ahead of the server's. {quote_log(log)}"
                )
            time.sleep(min(5 * attempt, 60))
    say(f"The run has ended. This client's results are in {run.output_dir}.")


def _wait_for_server(run: RunSettings, server: Address) -> None:
    last_reason = None
    while reason := probe.why_unreachable(run, server):
        if reason != last_reason:
            say(f"No answer yet: {reason}")
        last_reason = reason
        time.sleep(_CLIENT_POLL_SECONDS)


def _require_flower() -> None:
    if find_spec("flwr") is None:
        raise UserError(
            "Running across machines needs Flower, and Python 3.11 or newer. Install paddle-trainers[federated]."
        )


@contextmanager
def _app_dir_and_log(federation: Federation, name: str) -> Iterator[tuple[AppDir, Path]]:
    """While this lasts SIGTERM unwinds, so that no process is left behind."""
    log_folder = Path(federation.run.output_dir) / "flower" / name
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with folder.exclusive(log_folder), AppDir.temporary(federation) as app_dir:
            yield app_dir, log_folder / "flower.log"
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _write_flwr_config(app_dir: AppDir, run: RunSettings, address: Address) -> None:
    """Tells the `flwr` command where our SuperLink is. A JSON string is also one of TOML."""
    lines = [
        "[superlink]",
        f'default = "{SUPERLINK_NAME}"',
        f"[superlink.{SUPERLINK_NAME}]",
        f"address = {json.dumps(str(address))}",
    ]
    if run.insecure:
        lines.append("insecure = true")
    else:
        lines.append(f"root-certificates = {json.dumps(connection.tls_file('tls_ca', run.tls_ca))}")
    write_text(app_dir.flower_home / "config.toml", "\n".join(lines) + "\n")


def _submit_app(app_dir: AppDir, run: RunSettings, address: Address) -> None:
    """Registers the nodes' keys with the SuperLink, and has it start our server."""
    _write_flwr_config(app_dir, run, address)
    owners = {}
    for name, path in (run.node_keys or {}).items():
        key_file = connection.tls_file("node_keys", path)
        node = run_flwr(["supernode", "register", key_file], app_dir, f"register the key of {name}")
        owners[int(node["node-id"])] = name
    app_dir.write_node_owners(owners)
    app = app_dir.folder / "app"
    write_text(app / "pyproject.toml", APP_PYPROJECT)
    run_flwr(["run", str(app)], app_dir, "start the run")


def _follow_server_app(app_dir: AppDir, superlink: "subprocess.Popen[bytes]", start_deadline: float, log: Path) -> None:
    """Shows what the server prints until it has ended, and raises its error."""
    while True:
        # Looked at before the outcome, which an app writes just before it ends.
        pid = app_dir.read_pid()
        app_is_running = is_alive(pid) if pid else time.monotonic() < start_deadline
        superlink_is_running = superlink.poll() is None

        outcome = app_dir.read_outcome()
        app_dir.show_console()
        if outcome is not None:
            if outcome.error is not None:
                raise UserError(outcome.error)
            return
        if not (app_is_running and superlink_is_running):
            raise UserError(f"The server's process has ended. Run the command again to resume. {quote_log(log)}")
        time.sleep(_SERVER_POLL_SECONDS)
