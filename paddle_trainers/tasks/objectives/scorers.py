"""The scorers of the objectives' records. A record without a label adds nothing. Imports no Paddle."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from paddle_trainers.metrics.classification import correlations, label_scores
from paddle_trainers.metrics.ranking import ranking_scores
from paddle_trainers.metrics.span_qa import answer_scores
from paddle_trainers.tasks.records import OutputRecord


class NoScores:
    """For an objective whose one score is the accuracy, which comes with the loss."""

    def add(self, record: OutputRecord) -> None:
        pass

    def result(self) -> dict[str, float]:
        return {}


class MultiLabelScorer:
    def __init__(self) -> None:
        self._predicted: list[list[str]] = []
        self._wanted: list[list[str]] = []

    def add(self, record: OutputRecord) -> None:
        if "label" in record:
            self._predicted.append(record["prediction"])
            self._wanted.append(record["label"])

    def result(self) -> dict[str, float]:
        return label_scores(self._predicted, self._wanted) if self._wanted else {}


class SingleLabelScorer:
    def __init__(self) -> None:
        self._predicted: list[list[str]] = []
        self._wanted: list[list[str]] = []

    def add(self, record: OutputRecord) -> None:
        if "label" in record:
            self._predicted.append([record["prediction"]])
            self._wanted.append([record["label"]])

    def result(self) -> dict[str, float]:
        if not self._wanted:
            return {}
        scores = label_scores(self._predicted, self._wanted)
        return {"accuracy": scores["accuracy"], "macro_f1": scores["macro_f1"]}  # Micro F1 would repeat the accuracy.


class TaggingScorer:
    def __init__(self) -> None:
        self._predicted: list[list[str]] = []
        self._wanted: list[list[str]] = []

    def add(self, record: OutputRecord) -> None:
        for predicted, wanted in zip(record["prediction"], record.get("labels", ()), strict=False):
            if wanted is not None:
                self._predicted.append([predicted])
                self._wanted.append([wanted])

    def result(self) -> dict[str, float]:
        if not self._wanted:
            return {}
        return {"macro_f1": label_scores(self._predicted, self._wanted)["macro_f1"]}


class RegressionScorer:
    def __init__(self) -> None:
        self._predicted: list[float] = []
        self._wanted: list[float] = []

    def add(self, record: OutputRecord) -> None:
        if "label" in record:
            self._predicted.append(record["prediction"])
            self._wanted.append(record["label"])

    def result(self) -> dict[str, float]:
        return correlations(self._predicted, self._wanted) if self._wanted else {}


class _MeanScorer:
    """Averages each score over the rows that have it."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()

    def _add_scores(self, scores: Mapping[str, float]) -> None:
        for name, value in scores.items():
            self._sums[name] += value
            self._counts[name] += 1

    def result(self) -> dict[str, float]:
        return {name: float(total / self._counts[name]) for name, total in self._sums.items()}


class AnswerScorer(_MeanScorer):
    def add(self, record: OutputRecord) -> None:
        if "answers" in record:
            self._add_scores(answer_scores(record["prediction"], record["answers"]))


class RankingScorer(_MeanScorer):
    """Only a query with a positive and a negative can be ranked well or badly."""

    def add(self, record: OutputRecord) -> None:
        if set(record.get("labels", ())) == {0, 1}:
            self._add_scores(ranking_scores(record["scores"], record["labels"]))


class EmbeddingScorer(RankingScorer):
    """For pairs, how each similarity correlates with the labels. For queries, the ranking and the mean cosines."""

    def __init__(self) -> None:
        super().__init__()
        self._similarities_by_suffix: dict[str, list[float]] = defaultdict(list)
        self._labels: list[float] = []

    def add(self, record: OutputRecord) -> None:
        super().add(record)
        if "label" in record:
            self._labels.append(record["label"])
            self._similarities_by_suffix[""].append(record["similarity"])
            for name, value in record["similarities"].items():
                self._similarities_by_suffix[f"_{name}"].append(value)
        if 1 in record.get("labels", ()):
            cosines = np.array(record["scores"])
            is_positive = np.array(record["labels"]) == 1
            mean_positive = cosines[is_positive].mean()
            negatives = cosines[~is_positive]
            self._add_scores({"mean_pos": mean_positive})
            if len(negatives):
                self._add_scores({"mean_neg": negatives.mean(), "margin": mean_positive - negatives.max()})

    def result(self) -> dict[str, float]:
        scores = super().result()
        for suffix, similarities in self._similarities_by_suffix.items():
            for name, value in correlations(similarities, self._labels).items():
                scores[name + suffix] = value
        return scores
