"""The trainer's half that evaluates and predicts, on our own evaluation loop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer.trainer_utils import EvalLoopOutput, EvalPrediction

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.batching.loaders import EvaluationBatches
from paddle_trainers.totals import Totals
from paddle_trainers.trainers.evaluation import Prediction, Record, Scorer, joined, run_evaluation
from paddle_trainers.trainers.persistence import PersistentTrainer


class EvaluatingTrainer(PersistentTrainer):
    has_perplexity = True
    prediction_fill = IGNORE_INDEX  # pads the batches' predictions and labels to one length
    _quiet: bool

    def count(self, batch: Mapping[str, Any]) -> Totals:
        """The batch's rows, real tokens and supervised units, without running the model."""
        raise NotImplementedError

    def make_scorer(self, dataset: Any) -> Scorer | None:
        """What scores the records of `evaluate_batch`, if it gives any."""
        return None

    def record_file(self, prefix: str) -> Path | None:
        """Where those records go."""
        return None

    def perplexity_of(self, totals: Totals) -> dict[str, float]:
        return {"ppl": totals.ppl} if self.has_perplexity else {}

    def _usable(self, dataset: Any, purpose: str) -> Any:
        """The dataset as the loaders take it."""
        raise NotImplementedError

    def get_eval_dataloader(self, eval_dataset: Any = None) -> EvaluationBatches:
        dataset, args = (
            self._usable(self.eval_dataset if eval_dataset is None else eval_dataset, "evaluation"),
            self.args,
        )
        share = args.per_device_eval_batch_size, args.dataset_world_size, args.dataset_rank
        return EvaluationBatches(
            dataset, self.data_collator, *share, args.dataloader_num_workers, bool(self.model_parallel)
        )

    def get_test_dataloader(self, test_dataset: Any) -> EvaluationBatches:
        return self.get_eval_dataloader(self._usable(test_dataset, "prediction"))

    def evaluate_batch(
        self, dataset: Any, numbers: Sequence[int], inputs: Mapping[str, Any], keep: bool
    ) -> tuple[Prediction, list[Record]]:
        """Runs `prediction_step`. A job that writes or scores a record for each row adds those."""
        return self.predict_batch(inputs, loss_only=not keep), []

    def predict_batch(self, inputs: Mapping[str, Any], *, loss_only: bool) -> Prediction:
        result = self.prediction_step(self.model_wrapped, dict(inputs), loss_only)
        if not isinstance(result, Prediction):  # from a subclass, which gives the batch's mean
            counts = self.count(inputs)
            total = 0.0 if result[0] is None else float(result[0].mean()) * counts.supervised
            known = counts if result[0] is not None else replace(counts, supervised=0)
            result = Prediction.of(known + Totals(objective=total, nll=total), *result)
        if self.preprocess_logits_for_metrics is None or result[1] is None:
            return result
        return Prediction.of(result.totals, result[0], self.preprocess_logits_for_metrics(*result[1:]), result[2])

    def evaluation_loop(
        self,
        dataloader: EvaluationBatches,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
        max_eval_iters: int | None = -1,
    ) -> EvalLoopOutput:
        wanted = self.compute_metrics is not None or description == "Prediction"
        scorer = None if self.args.prediction_loss_only else self.make_scorer(dataloader.dataset)
        self.model.eval()
        with paddle.no_grad():
            outcome = run_evaluation(
                self,
                dataloader,
                scorer=scorer,
                record_file=self.record_file(metric_key_prefix) if scorer else None,
                keep=wanted and not self.args.prediction_loss_only,
                max_rounds=max_eval_iters if max_eval_iters and max_eval_iters > 0 else None,
                label=description,
                quiet=self._quiet,
            )
        totals = outcome.totals
        predictions, labels = (joined(part, self.prediction_fill) for part in (outcome.predictions, outcome.labels))
        scores = {"loss": totals.nll / totals.supervised, **self.perplexity_of(totals)} if totals.supervised else {}
        scores |= totals.accuracy() | outcome.scores
        if self.compute_metrics is not None and predictions is not None and labels is not None:
            scores |= self.compute_metrics(EvalPrediction(predictions=predictions, label_ids=labels))
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in scores.items()}
        return EvalLoopOutput(predictions, labels, metrics, int(totals.rows))
