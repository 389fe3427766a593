"""The loaders that a trainer's arguments describe."""

from collections.abc import Callable
from typing import cast

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.data.batching.loaders import (
    Collate,
    Dataset,
    EvaluationBatches,
    IndexedDataset,
    PlannedSteps,
    StreamSteps,
    is_stream,
)
from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.errors import UserError


def as_indexed(dataset: Dataset) -> IndexedDataset | None:
    return None if is_stream(dataset) else cast(IndexedDataset, dataset)


def make_plan(args: TrainingArguments, settings: TrainerSettings) -> Plan:
    return Plan(
        args.per_device_train_batch_size,
        args.gradient_accumulation_steps,
        ranks=args.dataset_world_size,
        rank=args.dataset_rank,
        seed=args.seed,
        drop_last=args.dataloader_drop_last,
        sortish=settings.sortish_sampler,
    )


def training_steps(
    dataset: Dataset,
    collate: Collate,
    args: TrainingArguments,
    settings: TrainerSettings,
    *,
    completed: Callable[[], int],
    before_step: Callable[[], None],
) -> StreamSteps:
    plan = make_plan(args, settings)
    rows = as_indexed(dataset)
    if rows is None:
        return StreamSteps(dataset, collate, plan, completed, before_step)
    steps = plan.steps_per_epoch(len(rows))
    if not steps or (args.max_steps <= 0 and steps * args.num_train_epochs < 1):
        raise UserError(
            f"{len(rows)} training rows at {plan.rows_per_step} a step make no step. Lower the batch size, or "
            "raise num_train_epochs."
        )
    return PlannedSteps(rows, collate, plan, completed, before_step, args.dataloader_num_workers)


def evaluation_batches(dataset: Dataset, collate: Collate, args: TrainingArguments) -> EvaluationBatches:
    return EvaluationBatches(
        dataset,
        collate,
        batch_size=args.per_device_eval_batch_size,
        ranks=args.dataset_world_size,
        rank=args.dataset_rank,
        workers=args.dataloader_num_workers,
        always_feed=bool(model_parallel_mode(args)),
    )
