"""`federate CONFIG [--key value ...]`: runs a federation in one process, or its server, or one of its clients."""

from paddle_trainers.api.federate import federation_of, run
from paddle_trainers.cli import options
from paddle_trainers.config.federated import federated_key_groups
from paddle_trainers.federated.federation import Federation

_USAGE = """usage: paddle-trainers federate CONFIG [--key value ...]

CONFIG is a JSON or YAML file such as llm/config/federated.json. Its key `clients` is a list, and each entry has a name,
a task and a dataset_name_or_path. Flags win over the file's top level. A client's key at the top level holds for each
client that does not set it. docs/federated.md has the rest."""


def parse(argv: list[str]) -> Federation:
    return federation_of(options.read_settings(argv))


def main(argv: list[str]) -> int:
    if options.wants_help(argv):
        print(options.help_text(_USAGE, federated_key_groups()))
        return 0 if argv else 2
    run(parse(argv))
    return 0
