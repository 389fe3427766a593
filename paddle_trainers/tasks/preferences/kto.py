"""KTO: a loss on single answers, each marked as desirable or not."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from paddle_trainers.data.batching.answers import DESIRABLE, UNPAIRED_FIELDS, UnpairedCollator, answer_rows
from paddle_trainers.data.batching.batches import Batch, as_array
from paddle_trainers.data.batching.loaders import Dataset, IndexedDataset
from paddle_trainers.data.preferences.dataset import PreferenceDataset, WithOtherAnswers
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.parallel import ranks
from paddle_trainers.runners import answers
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.tasks.base import Prediction
from paddle_trainers.tasks.preferences.base import PreferenceTask, gradient_of
from paddle_trainers.totals import Totals

# PaddleNLP's names for the desirable rows and the others.
_SIDES = {"chosen": True, "rejected": False}
_BY_SIDE = tuple(f"{figure}/{side}" for figure in ("count", "rewards", "logps") for side in _SIDES)
KTO_SCORES = (*_BY_SIDE, "rewards/accuracies", "rewards/margins", "kl")


class KTOTask(PreferenceTask):
    """A desirable row costs sigmoid(beta (z - d)), and another sigmoid(beta (d - z)), each times its weight.

    d is the answer's log-probability less the reference's. z is the mean of that for prompts with another row's answer,
    or at least 0, and has no gradient. It is taken over a whole step or evaluation, however that is split.
    """

    name = "kto"
    columns = [*UNPAIRED_FIELDS, DESIRABLE]
    extra_sums = (*_BY_SIDE, "rewards/accuracies", "kl")
    kl = 0.0  # z

    def make_collator(self) -> UnpairedCollator:
        return UnpairedCollator(pad_id=0, max_length=self.max_positions)

    def usable_dataset(self, dataset: Dataset, purpose: str) -> Dataset:
        rows = cast(IndexedDataset, super().usable_dataset(dataset, purpose))
        return rows if isinstance(rows, PreferenceDataset) else WithOtherAnswers(rows)

    def count(self, batch: Batch) -> Totals:
        counts = super().count(batch)
        if np.shape(as_array(batch.get(DESIRABLE))) != (counts.rows,):
            raise UserError(
                f"A batch needs a {DESIRABLE} for each row, true or false. Check the collator, or pass none."
            )
        return counts

    def begin_step(self, batches: Sequence[Batch]) -> None:
        self._estimate_kl(batches)

    def begin_evaluation(self, batches: Iterable[Batch]) -> None:
        super().begin_evaluation(batches)
        self._estimate_kl(filter(None, batches))

    def _estimate_kl(self, batches: Iterable[Batch]) -> None:
        total = 0.0
        count = 0
        for rows in map(answer_rows, batches):
            mismatched = self.log_probs([row[1:] for row in rows])[:, 0]
            total += float((mismatched - self.reference_of(rows)[:, 1]).sum())
            count += len(rows)
        total, all_rows = ranks.add_up([total, count])
        self.kl = max(total / max(all_rows, 1), 0.0)

    def train_on(self, batch: Batch, options: ForwardOptions) -> Totals:
        rows = answer_rows(batch)
        reference = self.reference_of(rows)[:, 0]
        desirable = as_array(batch[DESIRABLE]).astype(bool)

        def loss_gradient(group: slice, log_probs: np.ndarray) -> np.ndarray:
            return gradient_of(
                lambda ratios: self._losses(ratios, desirable[group]), log_probs[:, 0] - reference[group]
            )

        log_probs, work = answers.run(self.running_model, [row[:1] for row in rows], options, loss_gradient)
        return work + self._sums(log_probs[:, 0], reference, desirable)

    def predict(self, batch: Batch, options: ForwardOptions, *, loss_only: bool) -> Prediction:
        """The predictions are the rows' rewards, and the labels are 1 for the desirable ones."""
        counts = self.count(batch)
        rows = answer_rows(batch)
        reference = self.reference_of(rows)[:, 0]
        desirable = as_array(batch[DESIRABLE]).astype(bool)
        log_probs = self.log_probs([row[:1] for row in rows])[:, 0]
        totals = counts + self._sums(log_probs, reference, desirable)
        if loss_only:
            return Prediction.of(totals)
        return Prediction.of(totals, self.preferences.beta * (log_probs - reference), desirable.astype(np.int64))

    def _losses(self, ratios: paddle.Tensor, desirable: np.ndarray) -> paddle.Tensor:
        settings = self.preferences
        slopes = paddle.to_tensor(np.where(desirable, -settings.beta, settings.beta), "float64")
        weights = paddle.to_tensor(
            np.where(desirable, settings.desirable_weight, settings.undesirable_weight), "float64"
        )
        return weights * paddle.nn.functional.sigmoid(slopes * (ratios - self.kl))

    def _sums(self, log_probs: np.ndarray, reference: np.ndarray, desirable: np.ndarray) -> Totals:
        ratios = log_probs - reference
        is_right = np.where(desirable, ratios > self.kl, ratios < self.kl)
        extra = {"rewards/accuracies": float(is_right.sum()), "kl": self.kl * len(ratios)}
        for side, label in _SIDES.items():
            own = desirable == label
            extra[f"count/{side}"] = float(own.sum())
            extra[f"rewards/{side}"] = self.preferences.beta * float(ratios[own].sum())
            extra[f"logps/{side}"] = float(log_probs[own].sum())
        objective = float(self._losses(paddle.to_tensor(ratios), desirable).sum())
        return Totals(objective=objective, nll=objective, extra=extra)

    def scores(self, totals: Totals) -> dict[str, float]:
        """A side's means, and with them the margin, are left out where it has no row."""
        scores = super().scores(totals)
        sums = totals.extra
        if not sums:  # an overridden `prediction_step` gives the loss alone
            return scores
        for side in _SIDES:
            count = sums[f"count/{side}"]
            scores[f"count/{side}"] = count
            if count:
                scores |= {name: sums[name] / count for name in (f"rewards/{side}", f"logps/{side}")}
        if sums["count/chosen"] and sums["count/rejected"]:
            scores["rewards/margins"] = scores["rewards/chosen"] - scores["rewards/rejected"]
        return scores | {name: sums[name] / totals.supervised for name in ("rewards/accuracies", "kl")}
