"""A sequence is a question with a window of its context, labelled with the answer's first and last position."""

from collections.abc import Sequence

import numpy as np

from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.metrics.span_qa import answer_scores
from paddle_trainers.tasks.objectives.base import (
    Example,
    MeanScores,
    Objective,
    Record,
    Tensor,
    by_group,
    choice_loss,
    judged,
    known,
    record,
    require_labels,
)
from paddle_trainers.tasks.objectives.span_search import best_span
from paddle_trainers.totals import Totals


class _Scorer(MeanScores):
    def add(self, row: Record) -> None:
        if "answers" in row:
            self.add_scores(answer_scores(row["prediction"], row["answers"]))


def _answered(rows: Sequences) -> np.ndarray:
    """A position past its sequence's end counts as no label."""
    return known(rows.labels) & (rows.labels.reshape(len(rows.lengths), -1).max(axis=1) < rows.lengths)


class SpanQa(Objective):
    metrics = ("accuracy", "exact_match", "f1")

    def __init__(self, settings: TaskSettings, *, no_answer: bool, causal: bool) -> None:
        self.settings, self.no_answer, self.null_at = settings, no_answer, -1 if causal else 0
        self.description = f"span QA, where {'a question may have no' if no_answer else 'each question has an'} answer"

    def units(self, rows: Sequences) -> int:
        if len(labels := rows.labels[known(rows.labels)]):
            holds = labels.dtype.kind != "f" and labels.shape[1:] == (2,) and labels.min() >= 0
            require_labels(holds, rows, "a first and a last position for each sequence")
        return int(_answered(rows).sum())

    def loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        kept, steps = _answered(rows), np.arange(rows.lengths.max())
        real = steps < rows.lengths[kept, None]
        index = ((rows.lengths.cumsum() - rows.lengths)[kept, None] + steps) * real
        logits = paddle.gather(outputs, paddle.to_tensor(index.ravel())).reshape([*index.shape, 2])
        both = logits.transpose([2, 0, 1]).reshape([-1, len(steps)])  # all starts, then all ends
        total, right = choice_loss(both, np.tile(real, (2, 1)), rows.labels[kept].T.ravel().astype(np.int64))
        return total / 2, judged(right.reshape(2, -1).all(axis=0))

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[Example]) -> list[Record]:
        windows, records = iter(rows.by_sequence(outputs)), []
        for example, size in zip(examples, rows.sizes, strict=True):
            logits = [next(windows) for _ in range(size)]
            if example is None:  # a dataset of tokens alone has no text to answer with
                records.append({"positions": [values.argmax(axis=0).tolist() for values in logits]})
                continue
            span = best_span(logits, example["windows"], self.settings.max_answer_length, self.null_at)
            text = example["windows"]["context"][span.start : span.end]
            found = {"prediction": text.strip(), "start": span.end - len(text.lstrip()), "score": span.score}
            if self.no_answer:
                found["no_answer_score"] = span.null_score
                if span.null_score - span.score > self.settings.no_answer_threshold:
                    found |= {"prediction": "", "start": None}
            records.append(record(example, example["label"], "answers", **found))
        return records

    def predictions(self, outputs: np.ndarray, rows: Sequences) -> tuple[np.ndarray, np.ndarray]:
        return by_group(outputs, rows.lengths), rows.labels

    def scorer(self) -> _Scorer:
        return _Scorer()
