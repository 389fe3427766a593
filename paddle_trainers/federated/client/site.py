"""What one client has of its own: its settings, its data and its folder. Imports no Paddle."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from paddle_trainers.checkpoint import manifest
from paddle_trainers.checkpoint.released_data import ReleasedRun
from paddle_trainers.config.keys import Effect, values_with
from paddle_trainers.console import say
from paddle_trainers.data.io.cache import digest
from paddle_trainers.federated.client.data import ClientData, read_client_data
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import SharedClassifier
from paddle_trainers.federated.stored import Identity
from paddle_trainers.federated.vocabulary import Vocabulary


class TrainData(NamedTuple):
    """A run that began under release 0.1.0 goes on knowing its rows by what that release made of them."""

    fingerprint: str  # by today's rules
    known_as: str
    rows: int  # as the server knows them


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
        return read_client_data(self.settings, self.vocabulary, self.run.seed, resumes=self._resumed is not None)

    @cached_property
    def identity(self) -> Identity:
        """What must stay the same for the stored state to go on."""
        return {**self.run.agreed(self.settings), "train_data": self.train_data.known_as}

    @cached_property
    def train_data(self) -> TrainData:
        dataset = self.data.datasets["train"]
        fingerprint = dataset.fingerprint[:16]
        today = TrainData(fingerprint, fingerprint, len(dataset))
        if self._resumed is None:
            return today
        saved = manifest.read_manifest(self._resumed)
        if "train_data" in saved:
            recorded = TrainData(**saved["train_data"])
            return recorded if recorded.fingerprint == fingerprint else today
        known_as = saved["run"]["train_data"]
        other_settings = manifest.differences(saved["run"], self.run.agreed(self.settings))
        if known_as == fingerprint or other_settings or dataset.released is None:
            return today
        released = ReleasedRun(self._resumed, known_as, self.data.tokenizer)
        rows = released.rows_of(dataset, dataset.released, [], vouched=self.run.data_is_unchanged)
        return TrainData(fingerprint, known_as, rows)

    @property
    def evaluation(self) -> str:
        """A hash of the dev rows, with their references, and of the keys that decide their scores."""
        dev = self.data.datasets["dev"]
        scoring = values_with(self.settings, Effect.CHANGES_SCORES)
        return digest([dev.fingerprint, dev.store.content_digest(("example",)), scoring])[:16]

    @property
    def shared_classifier(self) -> SharedClassifier | None:
        head = self.data.head
        if head is None or not self.run.shares_classifier():
            return None
        return SharedClassifier(head.outputs, digest(head.labels)[:16])

    @cached_property
    def _resumed(self) -> Path | None:
        """The checkpoint that was written last, unless the run starts anew."""
        checkpoints = [] if self.run.overwrite_output_dir else self.checkpoints()
        return max(checkpoints, key=lambda folder: (folder / manifest.MANIFEST).stat().st_mtime, default=None)

    def checkpoints(self) -> list[Path]:
        """Those of both stages."""
        return sorted(path.parent for path in self.folder.glob(f"*/checkpoint-*/{manifest.MANIFEST}"))
