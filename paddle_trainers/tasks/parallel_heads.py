"""Adapters under Parallel, where each member has a head and labels of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from paddle_trainers.adapters.composition import last_name
from paddle_trainers.adapters.manage import ensure_adapters
from paddle_trainers.data.batching.batches import Batch
from paddle_trainers.errors import UserError
from paddle_trainers.parallel import ranks
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.tasks.base import TaskContext
from paddle_trainers.tasks.labelled import LabelledTask
from paddle_trainers.totals import Totals


class ParallelHeadsTask(LabelledTask):
    """The loss is the sum of the heads' losses, each a mean over its own labels in the global batch."""

    def __init__(self, context: TaskContext) -> None:
        if context.args.label_names:
            raise UserError("Under Parallel each head names its own labels. Pass label_names to add_head instead.")
        model = context.model
        adapters = ensure_adapters(model)
        names = [last_name(branch) for branch in adapters.branches]
        heads = [model.heads[name].spec for name in names]
        super().__init__(context, heads)
        self.members: dict[str, LabelledTask] = {}
        for number, name in enumerate(names):
            with adapters.branch(number, model):
                self.members[name] = LabelledTask(context, heads)
        self.runs_empty_batches = any(member.runs_empty_batches for member in self.members.values())
        self._weights: dict[str, float] = {}

    def each_member(self) -> Iterator[tuple[str, LabelledTask]]:
        """Each head's name and task. Until the next one is taken, the model runs that member alone."""
        for number, (name, member) in enumerate(self.members.items()):
            with ensure_adapters(self.model).branch(number, self.model):
                yield name, member

    def count(self, batch: Batch) -> Totals:
        counts = [member.count(batch) for _, member in self.each_member()]
        return replace(counts[0], supervised=sum(count.supervised for count in counts))

    def begin_step(self, batches: Sequence[Batch]) -> None:
        """The trainer divides by all heads' labels together. A head's weight makes that a division by its own."""
        own_labels = [sum(member.count(batch).supervised for batch in batches) for _, member in self.each_member()]
        labels = ranks.add_up(own_labels)
        self._weights = {name: sum(labels) / count for name, count in zip(self.members, labels, strict=True) if count}

    def run_batch(self, batch: Batch, options: ForwardOptions) -> Totals:
        assert options.scale is not None
        totals = Totals()
        for name, member in self.each_member():
            weight = self._weights.get(name)
            if weight and (batch or member.runs_empty_batches):
                sums = member.run_batch(batch, replace(options, scale=options.scale * weight))
                totals += replace(sums, objective=sums.objective * weight, nll=sums.nll * weight)
        return totals
