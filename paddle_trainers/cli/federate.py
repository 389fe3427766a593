"""`federate CONFIG [--key value ...]`: runs a federation in one process, or its server, or one of its clients."""

import json
from dataclasses import dataclass
from typing import Any

from paddle_trainers.api.settings.conversion import Words
from paddle_trainers.api.settings.given import GivenValue, given_in, typed_values
from paddle_trainers.cli import options
from paddle_trainers.config.federated import ClientSettings, RunSettings, federated_key_groups
from paddle_trainers.errors import UserError
from paddle_trainers.federated.federation import Federation

_USAGE = """usage: paddle-trainers federate CONFIG [--key value ...]

CONFIG is a JSON or YAML file such as llm/config/federated.json. Its key `clients` is a list, and each entry has a name,
a task and a dataset_name_or_path. Flags win over the file's top level. A client's key at the top level holds for each
client that does not set it. docs/federated.md has the rest."""
_CLIENTS_EXAMPLE = '[{"name": "bank", "task": "classification", "dataset_name_or_path": "data/bank"}, ...]'


@dataclass
class _TopLevelSettings(RunSettings, ClientSettings):
    """The keys that the top level of a config may have."""


def parse(argv: list[str]) -> Federation:
    given = options.read_settings(argv)
    clients = given.pop("clients", GivenValue(None, "the config"))
    return Federation.of(typed_values(_TopLevelSettings, given), _client_values(clients))


def _client_values(clients: GivenValue) -> list[dict[str, Any]]:
    """The typed values of each entry of `clients`."""
    entries = clients.value
    if isinstance(entries, Words):
        try:
            entries = json.loads(" ".join(entries))
        except (ValueError, RecursionError):
            entries = None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"In {clients.source}, clients must be a list such as {_CLIENTS_EXAMPLE}.")
    values = []
    for number, entry in enumerate(entries, 1):
        given = given_in(f"{clients.source}, client {number}", entry)
        values.append(typed_values(ClientSettings, given))
    return values


def main(argv: list[str]) -> int:
    if options.wants_help(argv):
        print(options.help_text(_USAGE, federated_key_groups()))
        return 0 if argv else 2
    federation = parse(argv)
    if federation.run.listen or federation.run.connect:
        from paddle_trainers.federated.network import deployment

        return deployment.serve(federation) if federation.run.listen else deployment.join(federation)

    from paddle_trainers.federated.in_process import run_in_process

    run_in_process(federation)
    return 0
