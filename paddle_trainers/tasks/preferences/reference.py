"""The reference of a preference run: the model as it was given. It scores each row once, so no copy of it is kept."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from paddle_trainers.adapters.lora import adapter_weights, lora_layers
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.checkpoint.manifest import read_manifest
from paddle_trainers.checkpoint.reference_log_probs import ReferenceLogProbs, load_reference, row_key, save_reference
from paddle_trainers.console import say
from paddle_trainers.data.batching.answers import AnswerRow
from paddle_trainers.data.batching.batches import Batch
from paddle_trainers.data.io.records import counted
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.parallel import ranks
from paddle_trainers.run_files import MANIFEST

Weights = Mapping[str, paddle.Tensor]


class Reference:
    """`rows_of` checks a batch and gives its rows, and `score` gives their log-probabilities by the present weights."""

    def __init__(
        self,
        model: paddle.nn.Layer,
        rows_of: Callable[[Batch], Sequence[AnswerRow]],
        score: Callable[[Sequence[AnswerRow]], np.ndarray],
    ) -> None:
        self.model = model
        self.log_probs: ReferenceLogProbs = {}
        self._rows_of = rows_of
        self._score = score
        self._has_starting_weights = True
        self._starting_adapter: Weights = {}

    def of(self, rows: Sequence[AnswerRow]) -> np.ndarray:
        """[rows, 2]."""
        try:
            return np.array([self.log_probs[row_key(row)] for row in rows])
        except KeyError:
            raise UserError(
                "The reference has not scored a row of this batch. A dataset and its collator must give the same "
                "tokens for a row every time."
            ) from None

    def save(self, folder: Path) -> None:
        if self.log_probs:
            save_reference(self.log_probs, folder)

    def load(self, folder: Path) -> None:
        self.log_probs |= load_reference(folder)

    def take_from_run(self, run: Path) -> None:
        """For a model that was loaded from this folder. If that is a preference run's, its reference is the run's."""
        self.load(run)
        self._has_starting_weights = not self.log_probs
        if self.log_probs and _began_without_adapter(run):
            self._starting_adapter = _lora_turned_off(self.model)

    def leave_starting_weights(self) -> None:
        """An adapter is small enough to keep its first values, for rows that come later. A whole model is not."""
        if self._has_starting_weights and (lora_layers(self.model) or adapters_of(self.model) is not None):
            self._starting_adapter = _copies(adapter_weights(self.model))
        self._has_starting_weights = False

    def complete(self, batches: Iterable[Batch], purpose: str) -> None:
        """Scores the rows that have no score yet. Each rank gives its own batches, and gets the results of all."""
        known = len(self.log_probs)
        start = time.perf_counter()
        self.model.eval()
        for batch in batches:
            for scored in ranks.together(partial(self._score_new_rows, batch, purpose)):
                self.log_probs |= scored
        added = len(self.log_probs) - known
        if added:
            say(f"The reference scored {counted(added, 'row')} for {purpose} in {time.perf_counter() - start:.1f} s.")

    def _score_new_rows(self, batch: Batch, purpose: str) -> ReferenceLogProbs:
        by_key = {row_key(row): row for row in self._rows_of(batch)} if batch else {}
        new_rows = {key: row for key, row in by_key.items() if key not in self.log_probs}
        if not new_rows:
            return {}
        with self._starting_weights(purpose):
            return dict(zip(new_rows, self._score(list(new_rows.values())).tolist(), strict=True))

    @contextmanager
    def _starting_weights(self, purpose: str) -> Iterator[None]:
        if self._has_starting_weights:
            yield
            return
        if not self._starting_adapter:
            raise UserError(
                f"The reference has not scored these rows for {purpose}, and the model no longer has the weights that "
                "it started from. Run the training's own command with them as a split that it has not evaluated, dev "
                "or test: a finished run is not trained again. In Python, set trainer.later_datasets = [rows] before "
                "train()."
            )
        weights = adapter_weights(self.model)
        trained = _copies(weights)
        _assign(weights, self._starting_adapter)
        try:
            yield
        finally:
            _assign(weights, trained)


def _began_without_adapter(run: Path) -> bool:
    identity = read_manifest(run).get("run", {}) if (run / MANIFEST).exists() else {}
    return identity.get("model_starting_adapters") == "none"


def _lora_turned_off(model: paddle.nn.Layer) -> Weights:
    """Values with which the adapter adds nothing. Empty if more was trained than LoRA's two factors."""
    weights = adapter_weights(model)
    if adapters_of(model) is not None or not all(name.endswith((".lora_A", ".lora_B")) for name in weights):
        return {}
    return {name: paddle.zeros_like(weight) for name, weight in weights.items()}


def _copies(weights: Weights) -> Weights:
    return {name: weight.detach().clone() for name, weight in weights.items()}


@paddle.no_grad()
def _assign(weights: Weights, values: Weights) -> None:
    for name, weight in weights.items():
        paddle.assign(values[name], weight)
