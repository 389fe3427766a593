"""A client: answers each request from its own files and its stored state, so that any process can take the next."""

from functools import cached_property
from typing import TYPE_CHECKING, get_args

from paddle_trainers.config.federated import ASSIGN, TUNE, RunSettings
from paddle_trainers.data.io.cache import digest
from paddle_trainers.federated import stored
from paddle_trainers.federated.client.site import ClientSite
from paddle_trainers.federated.federation import Federation, naming_client
from paddle_trainers.federated.messages import PROTOCOL, Action, ClientDescription, Message, Rejected, RequestValues

if TYPE_CHECKING:
    from paddle_trainers.federated.client.worker import ClientWorker


class Client:
    """Imports Paddle only once it has to run a model."""

    def __init__(self, federation: Federation, name: str) -> None:
        self.site = ClientSite(federation, name)

    @cached_property
    def _worker(self) -> "ClientWorker":
        from paddle_trainers.federated.client.worker import ClientWorker

        return ClientWorker(self.site)

    def describe(self) -> ClientDescription:
        """Checks the data and the folder."""
        site = self.site
        description = ClientDescription(
            client=site.name,
            identity=site.identity,
            train_rows=site.train_data.rows,
            tokenizer=site.vocabulary.tokenizer.fingerprint[:16],
            evaluation=site.evaluation,
            classifier=site.shared_classifier,
        )
        if not site.run.overwrite_output_dir:
            for checkpoint in site.checkpoints():
                stored.require_same_run(checkpoint, site.identity)
        return description

    def handle(self, request: Message) -> Message:
        site = self.site
        if request.values.get("protocol") != PROTOCOL:
            raise Rejected(f"it speaks protocol {PROTOCOL}; install the same paddle-trainers on both machines")
        with naming_client(site.name):
            action = request.values["action"]
            if action == "describe":
                return self.describe().to_message()
            if action not in get_args(Action) or request.values["agreed"] != digest(site.run.agreed(site.settings)):
                raise Rejected("its settings differ from the server's")
            values = RequestValues.from_message(request)
            if not _is_part_of(site.run, values):
                raise Rejected("its settings do not provide for this request")
            return self._worker.answer(values, request)


def _is_part_of(run: RunSettings, values: RequestValues) -> bool:
    """Each stage has its own private parameters, so a request out of its place could send what is meant to stay."""
    if values.stage == ASSIGN and values.action == "train":
        return run.runs_assign and values.task in run.assign_tasks
    if values.action == "hand_over":
        return values.stage == ASSIGN and run.method == "atc" and run.rounds > 0
    if values.action == "prepare" and not run.has_contrastive_term:
        return False
    return values.stage == TUNE and run.rounds > 0
