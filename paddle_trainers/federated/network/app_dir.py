"""A temporary folder through which the command talks to the app that Flower starts on the same machine."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from paddle_trainers.config.federated import ClientSettings, RunSettings
from paddle_trainers.errors import UserError
from paddle_trainers.federated.federation import Federation
from paddle_trainers.storage import read_json_object, write_json

_VARIABLE = "PADDLE_TRAINERS_FLOWER_FOLDER"
# By default Flower reports its use, looks for updates, and installs what an app asks for.
FLOWER_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


class AppDir:
    def __init__(self, folder: Path) -> None:
        self.folder, self.console, self._shown = folder, folder / "console.txt", 0

    @classmethod
    @contextmanager
    def made_for(cls, federation: Federation) -> Iterator["AppDir"]:
        with tempfile.TemporaryDirectory(prefix="federate-", ignore_cleanup_errors=True) as folder:
            place = cls(Path(folder))
            place.note("settings", {**asdict(federation), "directory": os.getcwd()})
            place.console.touch()
            yield place

    @classmethod
    def inherited(cls) -> "AppDir":
        if _VARIABLE not in os.environ:
            raise UserError("Start this Flower process with `paddle-trainers federate`, and --listen or --connect.")
        return cls(Path(os.environ[_VARIABLE]))

    def note(self, name: str, value: dict[str, Any]) -> None:
        write_json(self.folder / f"{name}.json", value)

    def read(self, name: str) -> dict[str, Any] | None:
        return read_json_object(path) if (path := self.folder / f"{name}.json").exists() else None

    def federation(self) -> Federation:
        """The command's settings. Also moves to its directory, to which their paths are relative."""
        saved = read_json_object(self.folder / "settings.json")
        os.chdir(saved["directory"])
        return Federation(RunSettings(**saved["run"]), {k: ClientSettings(**x) for k, x in saved["clients"].items()})

    def show_news(self) -> None:
        """Prints the whole lines that the app has written since the last call."""
        with self.console.open("rb") as stream:
            stream.seek(self._shown)
            lines = b"".join(stream.read().rpartition(b"\n")[:2])
        self._shown += len(lines)
        sys.stdout.write(lines.decode("utf-8", "replace"))
        sys.stdout.flush()

    def environment(self) -> dict[str, str]:
        """Flower's programs start each other by name, so this Python's come first."""
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        own = {_VARIABLE: str(self.folder), "FLWR_HOME": str(self.folder / "home"), "PATH": path}
        return {**os.environ, **FLOWER_OFFLINE, **own}

    @contextmanager
    def running(self, command: list[str], log: Path) -> Iterator["subprocess.Popen[bytes]"]:
        """Runs one of Flower's services, and ends it with all that it has started."""
        with log.open("ab") as out:
            child = subprocess.Popen(command, env=self.environment(), stdin=subprocess.DEVNULL, stdout=out, stderr=out)
        try:
            yield child
        finally:
            family = []
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(child.pid).children(recursive=True)
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(3)
            child.kill()
            child.wait()
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
