"""`federate CONFIG [--key value ...]`: runs a federation in one process, or its server, or one of its clients."""

import json
from dataclasses import dataclass
from typing import Any

from paddle_trainers.cli import options
from paddle_trainers.config.federated import ClientSettings, RunSettings
from paddle_trainers.errors import UserError
from paddle_trainers.federated.federation import Federation

_USAGE = """usage: paddle-trainers federate CONFIG [--key value ...]

CONFIG is a JSON or YAML file such as llm/config/federated.json. Its key `clients` is a list, and each entry has a name,
a task and a dataset_name_or_path. Flags win over the file's top level. docs/federated.md has the rest.

Keys of the run:"""
_CLIENT_KEYS = "\nKeys of a client. At the top level, they hold for each client that does not set them:"


@dataclass
class _TopLevel(RunSettings, ClientSettings):
    pass


def _entries(value: Any, source: str) -> list[dict[str, Any]]:
    if isinstance(value, options.Words):
        try:
            value = json.loads(" ".join(value))
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        example = '[{"name": "bank", "task": "classification", "dataset_name_or_path": "data/bank"}, ...]'
        raise UserError(f"In {source}, clients must be a list such as {example}.")
    return [
        options.typed_values(ClientSettings, {key: (x, f"{source}, client {number}") for key, x in entry.items()})
        for number, entry in enumerate(value, 1)
    ]


def parse(argv: list[str]) -> Federation:
    given = options.read_settings(argv)
    clients = given.pop("clients", (None, "the config"))
    return Federation.of(options.typed_values(_TopLevel, given), _entries(*clients))


def main(argv: list[str]) -> int:
    if not argv or "--help" in argv or "-h" in argv:
        print(_USAGE, options.describe(RunSettings), _CLIENT_KEYS, options.describe(ClientSettings), sep="\n")
        return 0 if argv else 2
    federation = parse(argv)
    if federation.run.listen or federation.run.connect:
        from paddle_trainers.federated.network import deployment

        return deployment.serve(federation) if federation.run.listen else deployment.join(federation)

    from paddle_trainers.federated.run import run_in_process

    run_in_process(federation)
    return 0
