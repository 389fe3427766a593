"""What one client has of its own: its settings, its data and its folder. Imports no Paddle."""

from functools import cached_property
from pathlib import Path

from paddle_trainers.checkpoint import manifest
from paddle_trainers.console import say
from paddle_trainers.federated.client.data import ClientData, read_client_data
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.stored import Identity
from paddle_trainers.federated.vocabulary import Vocabulary


class ClientSite:
    """Reads the tokenizer and the data when they are first needed."""

    def __init__(self, federation: Federation, name: str) -> None:
        self.name = name
        self.run = federation.run
        self.settings = federation.clients[name]
        self.folder = Path(self.run.output_dir) / "clients" / name

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.run.model_name_or_path)

    @cached_property
    def data(self) -> ClientData:
        say(f"Client {self.name}, {self.settings.task}:")
        return read_client_data(self.settings, self.vocabulary, self.run.seed)

    @cached_property
    def identity(self) -> Identity:
        """What must stay the same for the stored state to go on."""
        return {**self.run.agreed(self.settings), "train_data": self.data.datasets["train"].fingerprint[:16]}

    def checkpoints(self) -> list[Path]:
        """Those of both stages."""
        return sorted(path.parent for path in self.folder.glob(f"*/checkpoint-*/{manifest.MANIFEST}"))
