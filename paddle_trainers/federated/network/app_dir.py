"""A temporary folder through which the command talks to the app that Flower starts on the same machine."""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from paddle_trainers.config.federated import ClientSettings, RunSettings
from paddle_trainers.errors import UserError
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.network.connection import own_hosts
from paddle_trainers.storage import read_json_object, write_json

_FOLDER_VARIABLE = "PADDLE_TRAINERS_FLOWER_FOLDER"
# By default Flower reports its use, looks for updates, and installs what an app asks for.
FLOWER_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


class AppOutcome(NamedTuple):
    """How the app has ended its part of the run."""

    error: str | None = None


class AppDir:
    def __init__(self, folder: Path, hosts_without_proxy: Sequence[str] = ()) -> None:
        self.folder = folder
        self.hosts_without_proxy = hosts_without_proxy
        self.console = folder / "console.txt"
        self.flower_home = folder / "home"
        self._bytes_shown = 0

    def _write(self, name: str, value: Mapping[str, object]) -> None:
        write_json(self.folder / f"{name}.json", value)

    def _read(self, name: str) -> dict[str, Any]:
        """Empty until the other side has written it."""
        path = self.folder / f"{name}.json"
        return read_json_object(path) if path.exists() else {}

    # The command's side

    @classmethod
    @contextmanager
    def temporary(cls, federation: Federation) -> Iterator["AppDir"]:
        with tempfile.TemporaryDirectory(prefix="federate-", ignore_cleanup_errors=True) as folder:
            app_dir = cls(Path(folder), own_hosts(federation.run))
            app_dir._write("settings", {**asdict(federation), "directory": os.getcwd()})
            app_dir.console.touch()
            yield app_dir

    def environment(self) -> dict[str, str]:
        """Flower's programs start each other by name, so this Python's come first."""
        users_hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
        no_proxy = "*" if users_hosts == "*" else ",".join(filter(None, [users_hosts, *self.hosts_without_proxy]))
        return {
            **os.environ,
            "no_proxy": no_proxy,
            **FLOWER_OFFLINE,
            _FOLDER_VARIABLE: str(self.folder),
            "FLWR_HOME": str(self.flower_home),
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        }

    def write_node_owners(self, owners: Mapping[int, str]) -> None:
        self._write("owners", {str(node): client for node, client in owners.items()})

    def read_pid(self) -> int | None:
        return self._read("started").get("pid")

    def read_outcome(self) -> AppOutcome | None:
        saved = self._read("outcome")
        return AppOutcome(saved["error"]) if saved else None

    def show_console(self) -> None:
        """Prints the whole lines that the app has written since the last call."""
        with self.console.open("rb") as stream:
            stream.seek(self._bytes_shown)
            unseen = stream.read()
        whole_lines = unseen[: unseen.rfind(b"\n") + 1]
        self._bytes_shown += len(whole_lines)
        sys.stdout.write(whole_lines.decode("utf-8", "replace"))
        sys.stdout.flush()

    # The app's side

    @classmethod
    def inherited(cls) -> "AppDir":
        if _FOLDER_VARIABLE not in os.environ:
            raise UserError("Start this Flower process with `paddle-trainers federate`, and --listen or --connect.")
        return cls(Path(os.environ[_FOLDER_VARIABLE]))

    def enter_federation(self) -> Federation:
        """The command's settings. Also moves to its directory, to which their paths are relative."""
        saved = read_json_object(self.folder / "settings.json")
        os.chdir(saved["directory"])
        clients = {name: ClientSettings(**settings) for name, settings in saved["clients"].items()}
        return Federation(RunSettings(**saved["run"]), clients)

    def read_node_owners(self) -> dict[int, str]:
        """The client of each authenticated node."""
        return {int(node): client for node, client in self._read("owners").items()}

    def write_pid(self) -> None:
        self._write("started", {"pid": os.getpid()})

    def write_outcome(self, outcome: AppOutcome) -> None:
        self._write("outcome", {"error": outcome.error})

    def open_console(self) -> TextIO:
        return self.console.open("a", buffering=1, encoding="utf-8")
