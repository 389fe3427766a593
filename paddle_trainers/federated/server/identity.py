"""Finds out which run this is, from the settings and from what the clients say of themselves. Imports no Paddle."""

from collections.abc import Mapping
from pathlib import Path

from paddle_trainers.checkpoint import manifest
from paddle_trainers.console import printable
from paddle_trainers.data.io.cache import digest
from paddle_trainers.errors import UserError
from paddle_trainers.federated import stored
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import ClientDescription, Transport, greeting
from paddle_trainers.federated.stored import Identity
from paddle_trainers.federated.vocabulary import Vocabulary

# What a run must have in common with the earlier one from whose Assign stage it starts.
_SHARED_WITH_ASSIGN = ("model_starting_weights", "tokenizer", "encoder_layers", "assign_private")


def meet_clients(
    federation: Federation, transport: Transport, checkpoint: Path | None
) -> tuple[Identity, dict[str, ClientDescription]]:
    """Has each client check its data. A run that resumes `checkpoint` knows them already, and can lack some."""
    run = federation.run
    identity: Identity = {}
    if checkpoint:
        stored.read_state(checkpoint)  # refuses a folder of another kind before anyone is kept waiting
        identity |= stored.read_identity(checkpoint)
    else:
        identity["decoder_head"] = "pretrained"  # a run that began under release 0.1.0 drew it at random
    identity["clients"] = list(federation.clients)
    identity["tokenizer"] = Vocabulary.of(run.model_name_or_path).tokenizer.fingerprint[:16]

    descriptions = {}
    replies = transport.greet(greeting())
    for name, client in federation.clients.items():
        agreed = run.agreed(client)
        for key, value in agreed.items():
            is_run_key = hasattr(run, key)
            identity[key if is_run_key else f"{name}.{key}"] = value
        reply = replies[name]
        if isinstance(reply, str):
            if not checkpoint:
                raise UserError(f"The run cannot start without client {name}, and {reply}.")
            continue
        description = ClientDescription.from_message(reply, name)
        _require_agreement(description, {**agreed, "tokenizer": identity["tokenizer"]})
        identity[f"{name}.train_rows"] = description.train_rows
        identity[f"{name}.train_data"] = str(description.identity.get("train_data"))[:16]
        descriptions[name] = description
    if run.shares_heads and run.shares_classifier():
        identity |= _shared_classifiers(federation, descriptions)
    return identity, descriptions


def _shared_classifiers(federation: Federation, descriptions: Mapping[str, ClientDescription]) -> Identity:
    """The outputs of each. Within a group they must stand for the same labels."""
    facts: Identity = {}
    for name, description in descriptions.items():
        if federation.clients[name].task == "seq2seq":
            continue
        classifier = description.classifier
        if classifier is None:
            raise UserError(f"Client {name} did not describe its classifier. Install the same paddle-trainers there.")
        first = next(other for other in federation.group_of(name) if other in descriptions)
        if classifier != descriptions[first].classifier:
            raise UserError(
                f"With share_heads a group has one classifier, and {first} and {name} have different labels. List all "
                "of the task's classes in the key labels, or give the two different groups."
            )
        facts[f"{name}.outputs"] = classifier.outputs
    return facts


def _require_agreement(description: ClientDescription, expected: Mapping[str, object]) -> None:
    described = {**description.identity, "tokenizer": description.tokenizer}
    for key, value in expected.items():
        if described.get(key) != value:
            found = printable(repr(described.get(key))[:200])
            raise UserError(
                f"Client {description.client} has {key}={found}, and the server {value!r}. Give both the same."
            )


def check_earlier_assign(assign_folder: Path, identity: Identity) -> str:
    """Requires that this run can start from the folder's models. Returns a hash of them."""
    earlier = manifest.verify(assign_folder)
    problems = manifest.differences(earlier["run"], {key: identity[key] for key in _SHARED_WITH_ASSIGN})
    for name in identity["clients"]:
        if name not in earlier["run"]["clients"]:
            problems.append(f"it has no client {name}")
    if problems:
        raise UserError(f"The Assign run in {assign_folder} does not fit: {'; '.join(problems)}. Check atc_load_from.")
    return digest(earlier["files"])[:16]
