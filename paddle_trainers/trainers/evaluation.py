"""The one evaluation loop. It adds up sums and counts, and keeps per-row results only for a caller that needs them."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer.trainer_utils import EvalLoopOutput, EvalPrediction

from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.console import is_first_rank, progress
from paddle_trainers.data.batching.batches import Batch, as_array
from paddle_trainers.data.batching.loaders import Dataset, EvaluationBatches
from paddle_trainers.errors import UserError
from paddle_trainers.parallel.ranks import gather, on_first_rank
from paddle_trainers.storage import staged
from paddle_trainers.tasks.base import PredictionStep, Task
from paddle_trainers.tasks.metric_function import FunctionScorer, MetricFunction
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.totals import Totals
from paddle_trainers.trainers.interruption import Interruption


class EvaluationRequest(NamedTuple):
    description: str  # the progress bar's label
    prefix: str  # of the metrics' names, and of the file of records
    keep_predictions: bool
    max_rounds: int | None  # a round is one batch on each rank
    compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None
    quiet: bool
    outputs_folder: Path
    interruption: Interruption
    metric_function: MetricFunction | None = None


class _BatchResult(NamedTuple):
    """What a rank tells the others of its batch."""

    rows: range
    totals: Totals
    records: list[OutputRecord]
    predictions: np.ndarray | None
    labels: np.ndarray | None


@dataclass
class _Sums:
    """Of all the rows, or of one source's. The first rank alone scores records."""

    scorer: Scorer | None
    totals: Totals = field(default_factory=Totals)

    def add(self, result: _BatchResult) -> None:
        self.totals += result.totals
        if self.scorer is not None and is_first_rank():
            for record in result.records:
                self.scorer.add(record)

    def scores(self, task: Task) -> dict[str, float]:
        scores = task.scores(replace(self.totals, objective=self.totals.nll))  # without label smoothing
        return scores | on_first_rank(self.scorer.result) if self.scorer else scores


class _Tally:
    """Takes the batches' results in the order of their rows. The first rank alone writes records."""

    def __init__(
        self, make_scorer: Callable[[], Scorer | None], sources: Mapping[str, range], record_stream: IO[str] | None
    ) -> None:
        self.whole = _Sums(make_scorer())
        self.by_source = {name: _Sums(make_scorer()) for name in sources}
        self.sources = sources
        self.record_stream = record_stream
        self.next_row = 0
        self.predictions: list[np.ndarray] = []
        self.labels: list[np.ndarray] = []

    def add(self, result: _BatchResult) -> None:
        if result.rows.start < self.next_row:  # ranks that hold parts of one model all report its batch
            return
        self.next_row = result.rows.stop
        self.whole.add(result)
        source = next((name for name, rows in self.sources.items() if result.rows.start in rows), None)
        if source is not None:
            self.by_source[source].add(result)
        if result.predictions is not None:
            self.predictions.append(result.predictions)
        if result.labels is not None:
            self.labels.append(result.labels)
        if self.record_stream is None:
            return
        for record in result.records:
            sourced = record if source is None else {**record, "source": source}
            self.record_stream.write(json.dumps(sourced, ensure_ascii=False) + "\n")

    def scores(self, task: Task) -> dict[str, float]:
        """Those of all rows, and then of each source that was reached, with its name in front."""
        scores = self.whole.scores(task)
        for source, sums in self.by_source.items():
            if self.sources[source].start < self.next_row:
                scores |= {f"{source}_{name}": value for name, value in sums.scores(task).items()}
        return scores

    def check(self) -> None:
        if not self.next_row:
            raise UserError("The evaluation data has no rows. Give it some, or turn evaluation off.")
        if not math.isfinite(self.whole.totals.nll):
            raise UserError("The evaluation's loss is not finite, so the weights are unusable. Lower learning_rate.")


@paddle.no_grad()
def run_evaluation(
    task: Task, batches: EvaluationBatches, step: PredictionStep, request: EvaluationRequest
) -> EvalLoopOutput:
    """Every rank gets the same output."""

    def make_scorer() -> Scorer | None:
        scorer = None if task.args.prediction_loss_only else task.make_scorer(batches.dataset)
        if scorer is None or request.metric_function is None:
            return scorer
        return FunctionScorer(scorer, request.metric_function, task.name)

    record_file = request.outputs_folder / task.record_file_name(request.prefix) if make_scorer() else None
    rounds = min(filter(None, [batches.rounds, request.max_rounds]), default=None)
    is_shared_work = task.args.world_size > task.args.dataset_world_size or bool(model_parallel_mode(task.args))
    with (
        _record_stream(record_file) as stream,
        progress(request.description, rounds, "batch", hidden=request.quiet) as bar,
    ):
        tally = _Tally(make_scorer, batches.sources, stream)
        for rows, batch in islice(batches, request.max_rounds):
            work = partial(_evaluate_batch, task, batches.dataset, rows, batch, step, keep=request.keep_predictions)
            result = work() if is_shared_work else request.interruption.unless_signalled(work)
            request.interruption.check_evaluation()
            for rank_result in sorted(filter(None, gather(result)), key=lambda result: result.rows.start):
                tally.add(rank_result)
            bar.update()
        tally.check()

    prefix = f"{request.prefix}_"
    metrics = {prefix + name: value for name, value in tally.scores(task).items()}
    predictions = _joined(tally.predictions, task.prediction_fill)
    labels = _joined(tally.labels, task.prediction_fill)
    if request.compute_metrics is not None and predictions is not None and labels is not None:
        scores = request.compute_metrics(EvalPrediction(predictions=predictions, label_ids=labels))
        metrics |= {prefix + name.removeprefix(prefix): value for name, value in scores.items()}
    return EvalLoopOutput(predictions, labels, metrics, int(tally.whole.totals.rows))


def _evaluate_batch(
    task: Task, dataset: Dataset, rows: range, batch: Batch, step: PredictionStep, *, keep: bool
) -> _BatchResult | None:
    if not batch:
        return None
    prediction, records = task.evaluate_batch(dataset, rows, batch, step, loss_only=not keep)
    kept = [as_array(part) if keep and part is not None else None for part in prediction[1:]]
    return _BatchResult(rows, prediction.totals, records, *kept) if rows else None


def sums_behind(mean_loss: paddle.Tensor | None, counts: Totals) -> Totals:
    if mean_loss is None:
        return replace(counts, supervised=0)
    total = float(mean_loss.mean()) * counts.supervised
    return counts + Totals(objective=total, nll=total)


@contextmanager
def _record_stream(path: Path | None) -> Iterator[IO[str] | None]:
    if path is None or not is_first_rank():
        yield None
        return
    with staged(path) as hidden, hidden.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        yield stream


def _joined(batches: Sequence[np.ndarray], fill: int) -> np.ndarray | None:
    """The batches' rows in one array, padded along the second axis."""
    if not batches:
        return None
    if batches[0].ndim < 2:
        return np.concatenate(batches)
    width = max(batch.shape[1] for batch in batches)
    padded = []
    for batch in batches:
        margins = [(0, 0)] * batch.ndim
        margins[1] = (0, width - batch.shape[1])
        padded.append(np.pad(batch, margins, constant_values=fill))
    return np.concatenate(padded)
