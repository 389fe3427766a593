"""`federate`: a whole federation in one process, or its server, or one of its clients."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paddle_trainers.api.settings.config_file import read_config
from paddle_trainers.api.settings.conversion import Words
from paddle_trainers.api.settings.given import GivenValue, given_in, given_keywords, path_or_keys, typed_values
from paddle_trainers.config.federated import ClientSettings, RunSettings
from paddle_trainers.data.io.memory import as_location
from paddle_trainers.errors import UserError
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.server.baseline import Gain
from paddle_trainers.run_files import RESULTS_FILE
from paddle_trainers.storage import read_json_object

_CLIENTS_EXAMPLE = '[{"name": "bank", "task": "classification", "dataset_name_or_path": "data/bank"}, ...]'


@dataclass(frozen=True)
class FederateResult:
    """What `federate` returns. Each dictionary is by client, and is empty on the machine of a client.

    Attributes:
        output_dir: Holds report.html, all_results.json, and each client's model in clients/NAME/model.
        scores: The last ones on the dev rows, such as `eval_accuracy`, and with `do_predict` those on the test rows.
            They run from 0 to 1, and span QA adds `eval_em_f1_mean`. A client that missed the end has none.
        gains: With `baseline`, the name of the main `score`, its value `alone` and `federated`, and the `gain`.
        bytes_sent: Of the arrays and values that the client sent, without the network's own.
        bytes_received: The same for what it got.
        rounds_missed: The rounds in which it was away, late or rejected.
    """

    output_dir: Path
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    gains: dict[str, Gain] = field(default_factory=dict)
    bytes_sent: dict[str, int] = field(default_factory=dict)
    bytes_received: dict[str, int] = field(default_factory=dict)
    rounds_missed: dict[str, int] = field(default_factory=dict)


def federate(config: str | os.PathLike[str] | Mapping[str, object] | None = None, **keys: object) -> FederateResult:
    """Trains several clients together, each on rows that it keeps to itself, as `paddle-trainers federate` does.

    All clients run in this process, unless `listen` makes it their server or `connect` one of them. Every client's
    data is checked before any training. The same call resumes from the last whole round, with the result of an
    unbroken run; changed data, or a changed setting that shapes the training, is refused by name.

    Args:
        config: A JSON or YAML file of keys, or a dict of them.
        **keys: Config keys, which win over the config's top level. `clients` is a list with a dict for each, which has
            a `name`, a `task` and a `dataset_name_or_path`: files, or rows in memory, as for `finetune`. A client's key
            at the top level holds for each client that does not set it and whose task reads it.

    Raises:
        UserError: A setting, a data file or the output folder is not as it must be.
    """
    from paddle_trainers.api.process_state import as_in_a_new_process  # imports Paddle, which --help does without

    path, config_keys = path_or_keys(config)
    given = {} if path is None else given_in(path, read_config(path))
    keys = config_keys | keys
    clients = keys.get("clients")
    if isinstance(clients, list | tuple):
        keys["clients"] = [_with_location(entry) if isinstance(entry, Mapping) else entry for entry in clients]
    with as_in_a_new_process():
        return run(federation_of(given | given_keywords(_with_location(keys))))


def _with_location(keys: Mapping[str, object]) -> dict[str, object]:
    """Rows in memory become a file of the cache."""
    data = keys.get("dataset_name_or_path")
    return dict(keys) if data is None else {**keys, "dataset_name_or_path": as_location(data)}


def run(federation: Federation) -> FederateResult:
    settings = federation.run
    output_dir = Path(settings.output_dir)
    if settings.connect:
        from paddle_trainers.federated.network import deployment

        deployment.join(federation)
        return FederateResult(output_dir)
    if settings.listen:
        from paddle_trainers.federated.network import deployment

        deployment.serve(federation)
    else:
        from paddle_trainers.federated.in_process import run_in_process

        run_in_process(federation)
    return _read_result(output_dir)


def _read_result(output_dir: Path) -> FederateResult:
    """From its file, since on Flower the server is another process."""
    results = read_json_object(output_dir / RESULTS_FILE)
    return FederateResult(
        output_dir,
        scores=results["clients"],
        gains={client: Gain(**gain) for client, gain in results["gains"].items()},
        bytes_sent=results["bytes_sent"],
        bytes_received=results["bytes_received"],
        rounds_missed=results["rounds_missed"],
    )


@dataclass
class _TopLevelSettings(RunSettings, ClientSettings):
    """The keys that the top level of a config may have."""


def federation_of(given: Mapping[str, GivenValue]) -> Federation:
    """The checked settings of the run and of each client."""
    top_level = {name: value for name, value in given.items() if name != "clients"}
    clients = given.get("clients", GivenValue(None, "the config"))
    return Federation.of(typed_values(_TopLevelSettings, top_level), _client_values(clients))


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
