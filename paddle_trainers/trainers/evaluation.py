"""The evaluation loop. It adds up sums and counts, and keeps per-row results only for a caller that needs them."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from paddle_trainers.console import is_first_rank, progress
from paddle_trainers.data.batching.batches import IGNORE_INDEX, as_array
from paddle_trainers.data.batching.loaders import EvaluationBatches
from paddle_trainers.errors import UserError
from paddle_trainers.parallel.ranks import gather, on_first_rank
from paddle_trainers.storage import staged
from paddle_trainers.totals import Totals

Record = dict[str, Any]


class Prediction(tuple[Any, Any, Any]):
    """The (loss, predictions, labels) of `prediction_step`, which also carries the sums behind that loss."""

    totals: Totals

    @classmethod
    def of(cls, totals: Totals, loss: Any, predictions: Any = None, labels: Any = None) -> "Prediction":
        result = cls((loss, predictions, labels))
        result.totals = totals
        return result


class Scorer(Protocol):
    """Scores the rows' records, which it gets in the input's order."""

    def add(self, record: Record) -> None: ...

    def result(self) -> dict[str, float]: ...


class Job(Protocol):
    def evaluate_batch(
        self, dataset: Any, numbers: Sequence[int], inputs: Mapping[str, Any], keep: bool
    ) -> tuple[Prediction, list[Record]]: ...


@dataclass
class Outcome:
    totals: Totals = field(default_factory=Totals)
    scores: dict[str, float] = field(default_factory=dict)
    predictions: list[np.ndarray] = field(default_factory=list)
    labels: list[np.ndarray] = field(default_factory=list)


def joined(batches: list[np.ndarray], fill: int = IGNORE_INDEX) -> np.ndarray | None:
    """The batches' rows in one array, padded along the second axis."""
    if not batches or batches[0].ndim < 2:
        return np.concatenate(batches) if batches else None
    width = max(batch.shape[1] for batch in batches)
    margins = ([(0, 0), (0, width - batch.shape[1]), *[(0, 0)] * (batch.ndim - 2)] for batch in batches)
    return np.concatenate([np.pad(x, margin, constant_values=fill) for x, margin in zip(batches, margins, strict=True)])


@contextmanager
def _record_file(path: Path | None) -> Iterator[IO[str] | None]:
    if path is None or not is_first_rank():
        yield None
        return
    with staged(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        yield stream


def run_evaluation(
    job: Job,
    batches: EvaluationBatches,
    *,
    scorer: Scorer | None,
    record_file: Path | None,
    keep: bool,
    max_rounds: int | None,
    label: str,
    quiet: bool,
) -> Outcome:
    """Every rank gets the same outcome. With `keep`, it holds all predictions and labels."""
    outcome, next_row = Outcome(), 0
    rounds = min(filter(None, [batches.rounds, max_rounds]), default=None)
    with _record_file(record_file) as stream, progress(label, rounds, "batch", hidden=quiet) as bar:
        for numbers, inputs in islice(batches, max_rounds):
            mine = None
            if inputs:
                prediction, records = job.evaluate_batch(batches.dataset, numbers, inputs, keep)
                kept = [None if part is None or not keep else as_array(part) for part in prediction[1:]]
                mine = (numbers, prediction.totals, records, kept) if numbers else None
            for rows, totals, records, kept in sorted(filter(None, gather(mine)), key=lambda part: part[0].start):
                if rows.start < next_row:  # ranks that hold parts of one model all report its batch
                    continue
                next_row, outcome.totals = rows.stop, outcome.totals + totals
                for target, part in zip((outcome.predictions, outcome.labels), kept, strict=True):
                    target.extend([] if part is None else [part])
                for record in records if is_first_rank() else ():
                    if scorer:
                        scorer.add(record)
                    if stream:
                        stream.write(json.dumps(record, ensure_ascii=False) + "\n")
            bar.update()
        if not next_row:
            raise UserError("The evaluation data has no rows. Give it some, or turn evaluation off.")
        if not math.isfinite(outcome.totals.nll):
            raise UserError("The evaluation's loss is not finite, so the weights are unusable. Lower learning_rate.")
    if scorer:
        outcome.scores = on_first_rank(scorer.result)
    return outcome
