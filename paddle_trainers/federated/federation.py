"""From a config file and flags to the settings of the run and of each client. Imports no Paddle."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from paddle_trainers.config.federated import ATC_KEYS, TASKS_OF, ClientSettings, RunSettings
from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError, nearest


@contextmanager
def about(client: str) -> Iterator[None]:
    """Names the client in an error."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"Client {printable(client)}: {error}") from error


@dataclass
class Federation:
    """On a client's machine, `clients` may hold that client alone."""

    run: RunSettings
    clients: dict[str, ClientSettings]

    @classmethod
    def of(cls, shared: Mapping[str, Any], clients: Sequence[Mapping[str, Any]]) -> "Federation":
        """`shared` has the run's keys, and client keys that hold for each client whose task reads them."""
        own = {f.name for f in fields(RunSettings)}
        run = RunSettings(**{name: value for name, value in shared.items() if name in own})
        run.check()
        defaults = {name: value for name, value in shared.items() if name not in own}
        federation = cls(run, {})
        for number, given in enumerate(clients, 1):
            with about(given.get("name") or str(number)):
                client = _client(defaults, given)
                if client.name.lower() in map(str.lower, federation.clients):
                    raise UserError("another client has this name. Rename one.")
            federation.clients[client.name] = client
        federation._check_places()
        if not run.connect:
            federation._check_whole(defaults)
            federation._name_idle_keys({*shared, *(name for given in clients for name in given)})
        return federation

    def _check_places(self) -> None:
        run = self.run
        if run.listen and run.connect:
            raise UserError("listen makes this machine the server, and connect a client. Remove one.")
        if bool(run.connect) != bool(run.client):
            raise UserError("A client's machine needs both connect and client, as --connect HOST:PORT --client NAME.")
        if run.client and run.client not in self.clients:
            raise UserError(f"There is no client {run.client!r} in clients.{nearest(run.client, self.clients)}")
        for name in [run.client] if run.client else [] if run.listen else self.clients:
            if not self.clients[name].dataset_name_or_path:
                raise UserError(f"Client {name}: dataset_name_or_path is not set. Give the folder of its data.")
        if run.atc_load_from and Path(run.atc_load_from).resolve() == Path(run.output_dir).resolve():
            raise UserError("atc_load_from is output_dir, whose Assign run would be lost. Choose another output_dir.")

    def _check_whole(self, defaults: Mapping[str, Any]) -> None:
        run, count = self.run, len(self.clients)
        if count < (least := 1 if run.method == "isolated" else 2):
            raise UserError(f"method={run.method} needs at least {least} client(s), and clients has {count}. Add some.")
        for name in defaults.keys() & TASKS_OF.keys():
            if not any(client.task in TASKS_OF[name] for client in self.clients.values()):
                raise UserError(f"{name} is for task={' or '.join(TASKS_OF[name])}, which no client has. Remove it.")
        sizes = {f"neighbours of {name}": client.neighbours or 1 for name, client in self.clients.items()}
        for name, size in {"assign_clusters": run.assign_clusters, **sizes}.items():
            if run.method == "atc" and size > count:
                raise UserError(f"{name} is {size}, and there are {count} clients. Lower it.")

    def _name_idle_keys(self, given: set[str]) -> None:
        """One config serves each method and each way to run it, so these keys are no error."""
        run = self.run
        network = ("round_timeout", "join_timeout", "insecure", "tls_ca", "tls_certificate", "tls_key", "node_keys")
        idle = {
            f"with method={run.method}": (*ATC_KEYS, "neighbours") * (run.method != "atc")
            + ("private",) * (run.method == "isolated"),
            "with atc_load_from": ("assign_rounds", "assign_steps", "assign_tasks", "assign_clusters")
            * bool(run.atc_load_from),
            "in one process": (*network, "node_key") * (not run.listen),
        }
        for reason, names in idle.items():
            if named := [name for name in names if name in given]:
                notice(f"Without effect {reason}: {', '.join(named)}.")


def _client(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> ClientSettings:
    task = {**defaults, **given}.get("task")
    foreign = {name for name, tasks in TASKS_OF.items() if task not in tasks}
    client = ClientSettings(**{**{name: x for name, x in defaults.items() if name not in foreign}, **given})
    client.check()
    for name in foreign & given.keys():
        raise UserError(f"{name} is for task={' or '.join(TASKS_OF[name])}, and the task is {task}. Remove it.")
    return client
