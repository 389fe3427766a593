"""How many tokens a run has, and how many of them at once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import islice
from typing import cast

import numpy as np

from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.data.batching.answers import Answer
from paddle_trainers.data.batching.batches import IGNORE_INDEX, ROW_ENDS
from paddle_trainers.data.batching.groups import split_by_tokens
from paddle_trainers.data.batching.loaders import IndexedDataset
from paddle_trainers.data.batching.merged import merged_length
from paddle_trainers.data.batching.plan import chunks
from paddle_trainers.data.preferences.dataset import PreferenceDataset, prompt_and_answers
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.runners.options import CPU_GROUP_TOKENS
from paddle_trainers.tasks.objectives.choice import compares_rows
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.feeding import make_plan

_SAMPLED_ROWS = 2048  # of each split


@dataclass(frozen=True)
class BatchSize:
    """Of the largest micro-batch, in each respect."""

    rows: int = 0
    tokens: int = 0
    group_tokens: int = 0  # that a CPU runs at once
    longest: int = 0
    targets: int = 0  # the tokens that have logits

    def of_one_row(self) -> "BatchSize":
        return BatchSize(min(self.rows, 1), *(min(size, self.longest) for size in astuple(self)[1:]))


@dataclass(frozen=True)
class Workload:
    steps: int
    tokens: int  # in all steps, on all ranks
    training: BatchSize
    evaluation: BatchSize
    compares_rows: bool = False  # whether a row's loss depends on the other rows of its micro-batch

    @classmethod
    def of(cls, args: FinetuneArguments, datasets: Mapping[str, IndexedDataset]) -> "Workload":
        """From the first steps' rows and, in a run that goes beyond those, the longest row."""
        evaluated = [dataset for split, dataset in datasets.items() if split != "train"]
        evaluation = _largest(_evaluation_batch(args, dataset) for dataset in evaluated)
        dataset = datasets.get("train")
        plan = make_plan(args, args)
        steps_per_epoch = 0 if dataset is None else plan.steps_per_epoch(len(dataset))
        if dataset is None or not steps_per_epoch:
            return cls(0, 0, BatchSize(), evaluation)

        steps = args.max_steps if args.max_steps > 0 else int(steps_per_epoch * args.num_train_epochs)
        sampled = list(islice(plan.epoch(len(dataset), 0), min(steps, math.ceil(_SAMPLED_ROWS / plan.rows_per_step))))
        dealt = [rows for step in sampled for rows in plan.deal(step) if rows]
        batches = [_measure(args, dataset, rows) for rows in dealt]
        tokens_per_row = sum(batch.tokens for batch in batches) / max(sum(map(len, dealt)), 1)
        epochs, steps_left = divmod(steps, steps_per_epoch)
        rows = epochs * min(len(dataset), steps_per_epoch * plan.rows_per_step) + steps_left * plan.rows_per_step
        if steps > len(sampled):
            batches.append(_longest_row(dataset))
        is_compared = args.loss_type == "kto_pair" or (args.task == "embedding" and compares_rows(args, dataset))
        return cls(steps, round(rows * tokens_per_row), _largest(batches), evaluation, is_compared)


def _evaluation_batch(args: FinetuneArguments, dataset: IndexedDataset) -> BatchSize:
    batches = chunks(range(min(len(dataset), _SAMPLED_ROWS)), args.per_device_eval_batch_size)
    return _largest([*(_measure(args, dataset, rows) for rows in batches), _longest_row(dataset)])


def _longest_row(dataset: IndexedDataset) -> BatchSize:
    longest = int(dataset.input_lengths.max(initial=0)) if isinstance(dataset, TokenDataset) else 0
    return BatchSize(1, longest, longest, longest)


def _measure(args: FinetuneArguments, dataset: IndexedDataset, rows: Sequence[int]) -> BatchSize:
    if isinstance(dataset, PreferenceDataset):
        return _measure_answers(args, dataset, rows)
    items = [cast(Mapping[str, np.ndarray], dataset[row]) for row in rows]
    lengths = np.array([_token_count(item["input_ids"]) for item in items])
    targets = 0
    if isinstance(dataset, TokenDataset):
        targets = sum(int((item["labels"] != IGNORE_INDEX).sum()) for item in items)
    if args.task == "seq2seq":
        lengths += [len(item["labels"]) for item in items]
    unpacked = lengths
    if ROW_ENDS in items[0]:
        unpacked = np.concatenate([np.unique(item[ROW_ENDS], return_counts=True)[1] for item in items])
    group_tokens = max(unpacked[group].sum() for group in split_by_tokens(unpacked, CPU_GROUP_TOKENS))
    return BatchSize(len(rows), int(lengths.sum()), int(group_tokens), int(lengths.max()), targets)


def _measure_answers(args: FinetuneArguments, dataset: PreferenceDataset, rows: Sequence[int]) -> BatchSize:
    """The fast path runs a row's prompt once. The stock path runs it with each answer."""
    parts = [prompt_and_answers(dataset.store, dataset.rows[row]) for row in rows]
    targets = sum(len(answer) for _, *answers in parts for answer in answers)
    sequences = [[Answer.after(prompt, answer) for answer in answers] for prompt, *answers in parts]
    if not args.fast_path or model_parallel_mode(args):
        lengths = np.array([len(answer.input_ids) for row in sequences for answer in row])
    else:
        lengths = np.array(list(map(merged_length, sequences)))
    group_tokens = max(lengths[group].sum() for group in split_by_tokens(lengths, CPU_GROUP_TOKENS))
    return BatchSize(len(lengths), int(lengths.sum()), int(group_tokens), int(lengths.max()), targets)


def _token_count(ids: np.ndarray | list[np.ndarray]) -> int:
    """A labelled row may have several sequences."""
    return sum(map(len, ids)) if isinstance(ids, list) else len(ids)


def _largest(batches: Iterable[BatchSize]) -> BatchSize:
    return BatchSize(*map(max, zip(*map(astuple, batches), strict=True)))
