"""DPO and its family: a loss on each pair of a chosen and a rejected answer."""

from collections.abc import Sequence

import numpy as np

from paddle_trainers.data.batching.answers import PAIR_FIELDS, AnswerRow, PairCollator, answer_rows
from paddle_trainers.data.batching.batches import Batch
from paddle_trainers.framework import paddle
from paddle_trainers.parallel import ranks
from paddle_trainers.runners import answers
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.tasks.base import Prediction, TaskContext
from paddle_trainers.tasks.preferences.base import PreferenceTask, gradient_of
from paddle_trainers.tasks.preferences.pair_losses import PAIR_LOSSES, OddsRatio
from paddle_trainers.totals import Totals


def pair_means(loss_type: str) -> list[str]:
    """The logged figures that are means over the pairs, under PaddleNLP's names."""
    rewards = ["rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins"]
    odds = ["log_odds_ratio", "log_odds_chosen"] if PAIR_LOSSES[loss_type] is OddsRatio else []
    return [*rewards, "logps/chosen", "logps/rejected", *odds, _loss_key(loss_type)]


def _loss_key(loss_type: str) -> str:
    return "or_loss" if loss_type == "orpo" else f"{loss_type}_loss"


class DPOTask(PreferenceTask):
    """pref_loss_ratio x the mean loss of the pairs + sft_loss_ratio x the mean cross-entropy of the chosen tokens."""

    name = "dpo"
    columns = list(PAIR_FIELDS)

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self.loss = PAIR_LOSSES[self.loss_type](self.preferences, self.settings.label_smoothing)
        self.sft_weight = self.preferences.sft_weight(self.loss_type)
        self.extra_sums = (*pair_means(self.loss_type), "chosen_nll", "chosen_tokens")
        self._chosen_token_weight = 0.0

    def make_collator(self) -> PairCollator:
        return PairCollator(pad_id=0)

    def real_tokens(self, row: AnswerRow) -> int:
        """The prompt counts once."""
        chosen, rejected = row
        return len(chosen.input_ids) + rejected.scored_tokens

    def begin_step(self, batches: Sequence[Batch]) -> None:
        """The trainer divides by the step's pairs. This weight makes that a division by its chosen tokens."""
        if self.sft_weight:
            lengths = [chosen.scored_tokens for batch in batches for chosen, _ in answer_rows(batch)]
            pairs, tokens = ranks.add_up([len(lengths), sum(lengths)])
            self._chosen_token_weight = self.sft_weight * pairs / tokens

    def train_on(self, batch: Batch, options: ForwardOptions) -> Totals:
        rows = answer_rows(batch)

        def loss_gradient(group: slice, log_probs: np.ndarray) -> np.ndarray:
            divisors = self._divisors(rows[group])
            ratios = (log_probs - self.reference_of(rows[group])) / divisors
            gradient = gradient_of(lambda both: self.loss(*both.unbind(1)), ratios)
            return self.preferences.pref_loss_ratio * gradient / divisors - [self._chosen_token_weight, 0]

        log_probs, work = answers.run(self.running_model, rows, options, loss_gradient, at_once=self.loss.compares_rows)
        totals, _ = self._sums(rows, log_probs, self._chosen_token_weight)
        return work + totals

    def predict(self, batch: Batch, options: ForwardOptions, *, loss_only: bool) -> Prediction:
        """The predictions are each pair's two rewards. Its label is 0, the place of the chosen one."""
        counts = self.count(batch)
        rows = answer_rows(batch)
        token_weight = self.sft_weight * len(rows) / sum(chosen.scored_tokens for chosen, _ in rows)
        totals, rewards = self._sums(rows, self.log_probs(rows), token_weight)
        if loss_only:
            return Prediction.of(counts + totals)
        return Prediction.of(counts + totals, rewards, np.zeros(len(rows), np.int64))

    def _divisors(self, rows: Sequence[AnswerRow]) -> np.ndarray:
        return np.array([[answer.scored_tokens if self.loss.per_token else 1 for answer in row] for row in rows])

    def _sums(self, rows: Sequence[AnswerRow], log_probs: np.ndarray, token_weight: float) -> tuple[Totals, np.ndarray]:
        """And the rewards."""
        divisors = self._divisors(rows)
        ratios = (log_probs - self.reference_of(rows)) / divisors
        rewards = self.preferences.beta * ratios
        chosen, rejected = paddle.to_tensor(ratios).unbind(1)
        losses = self.preferences.pref_loss_ratio * self.loss(chosen, rejected).numpy()
        by_pair = {
            "rewards/chosen": rewards[:, 0],
            "rewards/rejected": rewards[:, 1],
            "rewards/accuracies": rewards[:, 0] > rewards[:, 1],
            "rewards/margins": rewards[:, 0] - rewards[:, 1],
            "logps/chosen": log_probs[:, 0] / divisors[:, 0],
            "logps/rejected": log_probs[:, 1] / divisors[:, 1],
            **{name: values.numpy() for name, values in self.loss.details(chosen, rejected).items()},
            _loss_key(self.loss_type): losses,
            "chosen_nll": -log_probs[:, 0],
            "chosen_tokens": np.array([row[0].scored_tokens for row in rows]),
        }
        extra = {name: float(values.sum()) for name, values in by_pair.items()}
        objective = float(losses.sum()) + token_weight * extra["chosen_nll"]
        return Totals(objective=objective, nll=objective, extra=extra), rewards

    def scores(self, totals: Totals) -> dict[str, float]:
        if not totals.extra:  # an overridden `prediction_step` gives the loss alone
            return super().scores(totals)
        means = {name: totals.extra[name] / totals.supervised for name in pair_means(self.loss_type)}
        sft_loss = self.sft_weight * totals.extra["chosen_nll"] / totals.extra["chosen_tokens"]
        return {"loss": means[_loss_key(self.loss_type)] + sft_loss, **means, "sft_loss": sft_loss}
