"""A sequence is a question with a window of its context, labelled with the answer's first and last position."""

from collections.abc import Sequence

import numpy as np

from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.data.labelled.tokenizing import ContextWindows
from paddle_trainers.framework import paddle
from paddle_trainers.tasks.objectives.base import Objective, RowExample, new_record
from paddle_trainers.tasks.objectives.labels import are_floats, first_sequences, has_label, padded_runs, require_labels
from paddle_trainers.tasks.objectives.losses import (
    accuracy_counts,
    masked_cross_entropy,
)
from paddle_trainers.tasks.objectives.scorers import (
    AnswerScorer,
)
from paddle_trainers.tasks.objectives.span_search import best_span
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.totals import Totals


def _has_answer_label(rows: Sequences) -> np.ndarray:
    """A position past its sequence's end counts as no label."""
    last_positions = rows.labels.reshape(len(rows.lengths), -1).max(axis=1)
    return has_label(rows.labels) & (last_positions < rows.lengths)


class SpanQa(Objective):
    """The mean of two cross-entropies over a window's tokens: that of the answer's start and that of its end."""

    metrics = ("accuracy", "exact_match", "f1")

    def __init__(self, settings: TaskSettings, *, no_answer: bool, causal: bool) -> None:
        self.settings = settings
        self.no_answer = no_answer
        self.null_position = -1 if causal else 0  # The token that stands for "no answer" must see the whole window.
        if no_answer:
            self.description = "span QA, where a question may have no answer"
        else:
            self.description = "span QA, where each question has an answer"

    def units(self, rows: Sequences) -> int:
        labels = rows.labels[has_label(rows.labels)]
        if len(labels):
            are_right = not are_floats(labels) and labels.shape[1:] == (2,) and labels.min() >= 0
            require_labels(are_right, rows, "a first and a last position for each sequence")
        return int(_has_answer_label(rows).sum())

    def loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        labelled = _has_answer_label(rows)
        positions = np.arange(rows.lengths.max())
        first_tokens = rows.lengths.cumsum() - rows.lengths
        real = positions < rows.lengths[labelled, None]
        tokens = np.where(real, first_tokens[labelled, None] + positions, 0)
        logits = paddle.gather(outputs, paddle.to_tensor(tokens.ravel())).reshape([*tokens.shape, 2])

        # A row for each sequence's start, and then one for each sequence's end.
        scores = logits.transpose([2, 0, 1]).reshape([-1, len(positions)])
        targets = rows.labels[labelled].T.ravel().astype(np.int64)
        total, is_correct = masked_cross_entropy(scores, np.tile(real, (2, 1)), targets)
        both_correct = is_correct.reshape([2, -1]).all(axis=0)
        return total / 2, accuracy_counts(both_correct)

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[RowExample]) -> list[OutputRecord]:
        by_window = rows.by_sequence(outputs)
        records = []
        for example, first, size in zip(examples, first_sequences(rows), rows.sizes, strict=True):
            logits = by_window[first : first + size]
            if example is None:  # A dataset of tokens alone has no text to answer with.
                records.append({"positions": [window.argmax(axis=0).tolist() for window in logits]})
                continue
            record = new_record(example) | self._predict(logits, example["windows"])
            if example["label"] is not None:
                record["answers"] = example["label"]
            records.append(record)
        return records

    def _predict(self, logits: list[np.ndarray], windows: ContextWindows) -> OutputRecord:
        span = best_span(logits, windows, self.settings.max_answer_length, self.null_position)
        text = windows["context"][span.start : span.end]
        predicted = {"prediction": text.strip(), "start": span.end - len(text.lstrip()), "score": span.score}
        if self.no_answer:
            predicted["no_answer_score"] = span.null_score
            if span.null_score - span.score > self.settings.no_answer_threshold:
                predicted["prediction"] = ""
                predicted["start"] = None
        return predicted

    def predictions(self, outputs: np.ndarray, rows: Sequences) -> tuple[np.ndarray, np.ndarray]:
        return padded_runs(outputs, rows.lengths), rows.labels

    def scorer(self) -> Scorer:
        return AnswerScorer()
