"""From a config file and flags to the settings of the run and of each client. Imports no Paddle."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_trainers.config.federated import TUNE, ClientSettings, NetworkSettings, RunSettings
from paddle_trainers.config.keys import keys_of
from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError, nearest

_CLIENT_KEYS = keys_of(ClientSettings)
_RUN_KEYS = keys_of(RunSettings)
# Those that only steer the rounds of Assign.
_ASSIGN_KEYS = ("assign_rounds", "assign_steps", "assign_tasks", "assign_clusters")
# Those that only steer the contrastive term.
_CONTRAST_KEYS = ("num_contrast", "contrast_length", "contrast_primary_weight", "contrast_topk", "contrast_temperature")
_ROLE_KEYS = ("listen", "connect", "client")


@contextmanager
def naming_client(client: str) -> Iterator[None]:
    """Puts the client's name before an error."""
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
        run = RunSettings(**{key: value for key, value in shared.items() if key in _RUN_KEYS})
        run.check()
        client_defaults = {key: value for key, value in shared.items() if key not in _RUN_KEYS}

        federation = cls(run, {})
        for number, entry in enumerate(clients, 1):
            with naming_client(entry.get("name") or str(number)):
                federation._add(_client_settings(client_defaults, entry))
        federation._check_this_machine()
        if not run.connect:
            federation._check_all_clients(client_defaults)
            federation._report_unused_keys(set(shared).union(*clients))
        return federation

    def group_of(self, name: str) -> list[str]:
        """The clients that keep one model with this one under FedAvg, itself included."""
        return [other for other, client in self.clients.items() if client.group == self.clients[name].group]

    def _add(self, client: ClientSettings) -> None:
        taken = {name.lower() for name in self.clients}  # names become folders, and some file systems ignore case
        if client.name.lower() in taken:
            raise UserError("another client has this name. Rename one.")
        self.clients[client.name] = client

    def _local_clients(self) -> list[str]:
        """Those whose data is on this machine."""
        if self.run.client:
            return [self.run.client]
        return [] if self.run.listen else list(self.clients)

    def _check_this_machine(self) -> None:
        run = self.run
        if run.listen and run.connect:
            raise UserError("listen makes this machine the server, and connect a client. Remove one.")
        if bool(run.connect) != bool(run.client):
            raise UserError("A client's machine needs both connect and client, as --connect HOST:PORT --client NAME.")
        if run.client and run.client not in self.clients:
            raise UserError(f"There is no client {run.client!r} in clients.{nearest(run.client, self.clients)}")
        for name in self._local_clients():
            if not self.clients[name].dataset_name_or_path:
                raise UserError(f"Client {name}: dataset_name_or_path is not set. Give the folder of its data.")
        if run.atc_load_from and Path(run.atc_load_from).resolve() == Path(run.output_dir).resolve():
            raise UserError("atc_load_from is output_dir, whose Assign run would be lost. Choose another output_dir.")

    def _check_all_clients(self, default_keys: Collection[str]) -> None:
        run = self.run
        count = len(self.clients)
        least = 1 if run.method == "isolated" else 2
        if count < least:
            raise UserError(f"method={run.method} needs at least {least} client(s), and clients has {count}. Add some.")
        for key in default_keys:
            if not any(_task_reads(client.task, key) for client in self.clients.values()):
                raise UserError(f"{_is_for_tasks(key)}, which no client has. Remove it.")
        if run.method == "fedavg":
            self._check_groups()
        if run.method == "atc":
            self._check_group_sizes()

    def _check_groups(self) -> None:
        for name, client in self.clients.items():
            first, *others = self.group_of(name)
            if not others:
                notice(f"Client {name} is the only one of its group, so it trains alone.")
            if self.run.share_heads and client.task != self.clients[first].task:
                raise UserError(
                    f"With share_heads a group has one task, and {first} has {self.clients[first].task} while {name} "
                    f"has {client.task}. Give each task's clients a group of their own."
                )

    def _check_group_sizes(self) -> None:
        run = self.run
        count = len(self.clients)
        if run.assign_clusters > count:
            raise UserError(f"assign_clusters is {run.assign_clusters}, and there are {count} clients. Lower it.")
        for name, client in self.clients.items():
            if client.neighbours and client.neighbours > count:
                raise UserError(
                    f"neighbours of {name} is {client.neighbours}, and there are {count} clients. Lower it."
                )

    def _report_unused_keys(self, given: Collection[str]) -> None:
        """One config serves each method and each way to run it, so these keys are no error."""

        def report(reason: str, keys: Sequence[str]) -> None:
            unused = [key for key in keys if key in given]
            if unused:
                notice(f"Without effect {reason}: {', '.join(unused)}.")

        run = self.run
        all_keys = _RUN_KEYS | _CLIENT_KEYS
        of_other_methods = [key for key, declared in all_keys.items() if not declared.serves_method(run.method)]
        report(f"with method={run.method}", of_other_methods)
        if run.atc_load_from:
            report("with atc_load_from", _ASSIGN_KEYS)
        if run.method == "atc" and not run.contrast_weight:
            report("with contrast_weight=0", _CONTRAST_KEYS)
        if not any("decoder" in run.parts(TUNE, client.task) for client in self.clients.values()):
            report("without a seq2seq client", ["copy_cross_attention"])
        heads_stay = all(run.is_private(TUNE, head) for head in ("encoder.pooler.", "classifier.", "decoder."))
        if run.shares_heads and heads_stay:
            report("while private has every head", ["share_heads"])
        if run.listen:
            report("with listen", ["save_rounds"])
        else:
            report("in one process", [key for key in keys_of(NetworkSettings) if key not in _ROLE_KEYS])


def _task_reads(task: str | None, key: str) -> bool:
    return key not in _CLIENT_KEYS or _CLIENT_KEYS[key].serves_task(task)


def _is_for_tasks(key: str) -> str:
    tasks = _CLIENT_KEYS[key].tasks or ()
    return f"{key} is for task={' or '.join(tasks)}"


def _client_settings(defaults: Mapping[str, Any], entry: Mapping[str, Any]) -> ClientSettings:
    task = entry.get("task", defaults.get("task"))
    values = {key: value for key, value in defaults.items() if _task_reads(task, key)}
    values.update(entry)
    client = ClientSettings(**values)
    client.check()
    for key in entry:
        if not _task_reads(task, key):
            raise UserError(f"{_is_for_tasks(key)}, and the task is {task}. Remove it.")
    return client
