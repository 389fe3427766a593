"""A run with method=isolated as the baseline of another: whether the two compare, and the gains. Imports no Paddle."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict

from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import ClientDescription, Scores
from paddle_trainers.federated.server.state import RoundRecord
from paddle_trainers.federated.stored import Identity
from paddle_trainers.run_files import RESULTS_FILE
from paddle_trainers.storage import read_json_object

MAIN_SCORES = {"classification": "eval_accuracy", "span_qa": "eval_f1", "seq2seq": "eval_rougel"}
# What two runs must have in common, and how a message says that they do not. The rate, the number of steps and the
# seed may differ, since each method has its own best.
_MUST_MATCH = {
    "task": "another task",
    "model": "another starting model, or another copy_cross_attention",
    "encoder_layers": "other encoder_layers",
    "decoder_head": "a decoder whose head started otherwise, as under release 0.1.0",
    "train_data": "other training rows, or other labels or length limits",
    "evaluation": "other dev rows, or other keys to generate and score with",
}


class Setup(TypedDict):
    """What a client's scores were reached on, as all_results.json has it. The model and the data are hashes."""

    task: str
    model: str
    encoder_layers: int | None
    decoder_head: str | None  # how it started, for seq2seq
    train_data: str
    evaluation: str
    steps: int
    learning_rate: float


@dataclass(frozen=True)
class TrainedAlone:
    score: str
    value: float
    steps: int
    learning_rate: float


@dataclass(frozen=True)
class Gain:
    """A client's main `score` on its dev rows, from 0 to 1: when trained `alone`, when `federated`, and the `gain`."""

    score: str
    alone: float
    federated: float
    gain: float


def client_setups(
    federation: Federation, identity: Identity, descriptions: Mapping[str, ClientDescription]
) -> dict[str, Setup]:
    """Of the clients that have said what they are scored on."""
    run = federation.run
    decoder_head = identity.get("decoder_head", "random")
    return {
        name: Setup(
            task=federation.clients[name].task,
            model=identity["model_starting_weights"],
            encoder_layers=run.encoder_layers,
            decoder_head=decoder_head if federation.clients[name].task == "seq2seq" else None,
            train_data=identity[f"{name}.train_data"],
            evaluation=description.evaluation,
            steps=run.rounds * run.local_steps,
            learning_rate=federation.clients[name].learning_rate,
        )
        for name, description in descriptions.items()
        if description.evaluation
    }


class _Results(TypedDict):
    """The part of all_results.json that a comparison reads."""

    clients: dict[str, Scores]
    rounds_missed: dict[str, int]
    setups: dict[str, Setup | None]


class Baseline:
    """The results of a finished run in which each of these clients trained alone."""

    def __init__(self, folder: Path, clients: list[str]) -> None:
        self.folder = folder
        self.clients = clients
        results_file = folder / RESULTS_FILE
        if not results_file.is_file():
            raise UserError(f"baseline is {folder}, which holds no finished run. Train there with method=isolated.")
        results = read_json_object(results_file)
        if results.get("method") != "isolated":
            self._refuse("its method is not isolated")
        try:
            self.results = TypeAdapter(_Results).validate_python(results)
        except ValidationError:
            raise UserError(
                f"{results_file} does not say what its scores were reached on. Run that run's command again, which "
                "only evaluates."
            ) from None

    @classmethod
    def of(cls, federation: Federation) -> "Baseline | None":
        run = federation.run
        if not run.baseline or run.method == "isolated":
            return None
        folder = Path(run.baseline)
        if folder.resolve() == Path(run.output_dir).resolve():
            raise UserError("baseline is output_dir, whose run would be lost. Choose another output_dir.")
        return cls(folder, list(federation.clients))

    def comparable_with(self, setups: Mapping[str, Setup]) -> dict[str, TrainedAlone]:
        """Each client's result alone. Refuses a baseline whose scores measure something else."""
        for name in self.clients:
            if name not in setups:
                notice(f"Client {name} has not said what it is scored on, so it gets no gain over the baseline.")
        return {name: self._trained_alone(name, setup) for name, setup in setups.items()}

    def _trained_alone(self, name: str, setup: Setup) -> TrainedAlone:
        theirs = self.results["setups"].get(name)
        if theirs is None:
            self._refuse(f"it has no scores of client {name}")
        for fact, difference in _MUST_MATCH.items():
            if theirs.get(fact) != setup.get(fact):
                self._refuse(f"there client {name} had {difference}")
        if self.results["rounds_missed"].get(name):
            self._refuse(f"there client {name} missed some rounds")
        score = MAIN_SCORES[setup["task"]]
        value = self.results["clients"].get(name, {}).get(score)
        if value is None:
            self._refuse(f"it has no {score} of client {name}")
        return TrainedAlone(score, value, theirs["steps"], theirs["learning_rate"])

    def _refuse(self, reason: str) -> NoReturn:
        raise UserError(
            f"The baseline in {printable(str(self.folder))} cannot be compared with this run: {reason}. Run this "
            "config with method=isolated and another output_dir, and give that as baseline."
        )


def gains_in(record: RoundRecord, alone: Mapping[str, TrainedAlone]) -> dict[str, Gain]:
    """Of the clients that were evaluated after this round."""
    gains = {}
    for name, baseline in alone.items():
        value = record.scores_of(name).get(baseline.score)
        if value is not None:
            gains[name] = Gain(baseline.score, baseline.value, value, value - baseline.value)
    return gains
