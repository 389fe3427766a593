"""Training and evaluation under Parallel, where each member has its own head and labels."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer.trainer_utils import EvalLoopOutput

from paddle_trainers.adapters.composition import last_name
from paddle_trainers.adapters.manage import ensure_adapters
from paddle_trainers.data.batching.loaders import MicroBatch
from paddle_trainers.errors import UserError
from paddle_trainers.parallel import ranks
from paddle_trainers.totals import Totals
from paddle_trainers.trainers.task import TaskTrainer


class ParallelHeadsTrainer(TaskTrainer):
    """The loss is the sum of the heads' losses, each a mean over its own labels in the global batch."""

    def __init__(self, model: Any = None, **trainer_kwargs: Any) -> None:
        if getattr(trainer_kwargs.get("args"), "label_names", None):
            raise UserError("Under Parallel each head names its own labels. Pass label_names to add_head instead.")
        self._single = False  # whether one member is running alone
        self._names = list(map(last_name, ensure_adapters(model).branches))
        super().__init__(model, **trainer_kwargs)
        self._jobs = [self.job_for(model.heads[name].spec, self.args) for name in self._names]
        self.runs_empty_batches = any(objective.batch_wide for _, objective in self._jobs)

    def active_heads(self, model: Any) -> list[Any]:
        return [model.heads[name] for name in self._names]

    def _each_member(self) -> Iterator[int]:
        for number, job in enumerate(self._jobs):
            with ensure_adapters(self.model).branch(number, self.model):
                self._single, (self.task, self.objective) = True, job
                try:
                    yield number
                finally:
                    self._single, (self.task, self.objective) = False, self._jobs[0]

    def _counts(self, batch: Mapping[str, Any]) -> list[Totals]:
        return [TaskTrainer.count(self, batch) for _ in self._each_member()]

    def count(self, batch: Mapping[str, Any]) -> Totals:
        if self._single:
            return super().count(batch)
        counts = self._counts(batch)
        return replace(counts[0], supervised=sum(count.supervised for count in counts))

    def training_step(self, model: Any, inputs: MicroBatch) -> paddle.Tensor:
        if inputs.index == 0:
            counts = [self._counts(batch) for batch in inputs.step if batch]
            units = ranks.add_up([sum(x[number].supervised for x in counts) for number in range(len(self._jobs))])
            # The core divides by all heads' labels together.
            self._shares = [own and sum(units) / own for own in units]
        return super().training_step(model, inputs)

    def run_batch(self, batch: Mapping[str, Any], scale: float) -> Totals:
        total = Totals()
        for number in self._each_member():
            if (share := self._shares[number]) and (batch or self.objective.batch_wide):
                sums = super().run_batch(batch, scale * share)
                total += replace(sums, objective=sums.objective * share, nll=sums.nll * share)
        return total

    def evaluation_loop(self, *arguments: Any, metric_key_prefix: str = "eval", **named: Any) -> EvalLoopOutput:
        """Each head's scores are under its name, and predictions and labels are tuples with an entry a head."""
        prefixes = [f"{metric_key_prefix}_{name}" for name in self._names]
        results = [
            TaskTrainer.evaluation_loop(self, *arguments, metric_key_prefix=prefixes[number], **named)
            for number in self._each_member()
        ]
        predictions, labels, scores, rows = zip(*results, strict=True)
        metrics = {name: value for own in scores for name, value in own.items()}
        if losses := [metrics[key] for prefix in prefixes if (key := f"{prefix}_loss") in metrics]:
            metrics[f"{metric_key_prefix}_loss"] = sum(losses)
        return EvalLoopOutput(predictions, labels, metrics, rows[0])
