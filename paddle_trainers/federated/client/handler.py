"""A client: answers each request from its own files and its stored state, so that any process can take the next."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_trainers.checkpoint import manifest
from paddle_trainers.console import say
from paddle_trainers.data.io.cache import digest
from paddle_trainers.errors import UserError
from paddle_trainers.federated.client.data import ClientData, read_client_data
from paddle_trainers.federated.federation import Federation, about
from paddle_trainers.federated.messages import PROTOCOL, Message, Rejected
from paddle_trainers.federated.vocabulary import Vocabulary

if TYPE_CHECKING:
    from paddle_trainers.federated.client.local_work import LocalWork

ACTIONS = ("train", "hand_over", "prepare", "evaluate")


class Client:
    """Imports Paddle only once it has to run a model."""

    def __init__(self, federation: Federation, name: str) -> None:
        self.run, self.settings, self.name = federation.run, federation.clients[name], name
        self.folder = Path(self.run.output_dir) / "clients" / name

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.run.model_name_or_path)

    @cached_property
    def data(self) -> ClientData:
        say(f"Client {self.name}, {self.settings.task}:")
        return read_client_data(self.settings, self.vocabulary, self.run.seed)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must stay the same for the stored state to go on."""
        return {**self.run.agreed(self.settings), "train_data": self.data.datasets["train"].fingerprint[:16]}

    @cached_property
    def work(self) -> "LocalWork":
        from paddle_trainers.federated.client.local_work import LocalWork

        return LocalWork(self)

    def stored(self) -> list[Path]:
        return sorted(path.parent for path in self.folder.glob(f"*/checkpoint-*/{manifest.MANIFEST}"))

    def describe(self) -> Message:
        """Checks the data and the folder."""
        identity, rows = self.identity, len(self.data.datasets["train"])
        for stored in () if self.run.overwrite_output_dir else self.stored():
            if changed := manifest.differences(manifest.read_manifest(stored)["run"], identity):
                raise UserError(
                    f"{stored} belongs to another run: {'; '.join(changed)}. Restore what changed, choose another "
                    "output_dir, or set overwrite_output_dir to start anew."
                )
        tokenizer = self.vocabulary.codec.fingerprint[:16]
        return Message({"client": self.name, "identity": identity, "train_rows": rows, "tokenizer": tokenizer})

    def handle(self, request: Message) -> Message:
        values = request.values
        if values.get("protocol") != PROTOCOL:
            raise Rejected(f"it speaks protocol {PROTOCOL}; install the same paddle-trainers on both machines")
        with about(self.name):
            if values["action"] == "describe":
                return self.describe()
            if values["action"] not in ACTIONS or values["agreed"] != digest(self.run.agreed(self.settings)):
                raise Rejected("its settings differ from the server's")
            action: Callable[[Message], Message] = getattr(self.work, values["action"])
            return action(request)
