"""Sequence parallelism: a group of ranks gets one batch, and each runs a shard of every row's tokens.

Attention is the only step that looks across tokens. For it the group gathers its keys and values, which asks nothing of
the head count and needs only all_gather and all_reduce.
"""

from dataclasses import dataclass
from functools import cache
from typing import TypeAlias, TypeVar

import numpy as np

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels
from paddle_trainers.kernels.operands import AttentionHeads, AttentionOptions, Spans
from paddle_trainers.timing import StepClock

# isort: split
from paddle.distributed.communication.group import Group
from paddlenlp.trainer import TrainingArguments

T = TypeVar("T")
Tensor: TypeAlias = paddle.Tensor
PyLayerContext: TypeAlias = paddle.autograd.PyLayerContext
dist = paddle.distributed


@dataclass(frozen=True)
class SequenceParallelGroup:
    """`size` neighbouring ranks, among which this one is number `rank`."""

    size: int
    rank: int
    process_group: Group | None  # None if these are all the ranks

    def gather(self, value: T) -> list[T]:
        values: list[T] = []
        dist.all_gather_object(values, value, self.process_group)
        return values


def sequence_parallel_group(args: TrainingArguments) -> SequenceParallelGroup | None:
    """This rank's group; None without sequence parallelism."""
    size = getattr(args, "sequence_parallel_size", 1)
    if size <= 1:
        return None
    if args.dataset_world_size * size != dist.get_world_size():
        raise UserError("sequence_parallel_size works only as a key of FinetuneArguments. Use that class.")
    return _join_group(size)


@cache
def _join_group(size: int) -> SequenceParallelGroup:
    all_members = [list(range(first, first + size)) for first in range(0, dist.get_world_size(), size)]
    own_group, rank_in_group = divmod(dist.get_rank(), size)
    if len(all_members) == 1:
        process_group = None
    else:
        # Every rank must take part in making every group.
        process_groups = [dist.new_group(members) for members in all_members]
        process_group = process_groups[own_group]
    return SequenceParallelGroup(size, rank_in_group, process_group)


class _AllGather(paddle.autograd.PyLayer):
    """The ranks' tensors end to end. A rank's gradient is the sum of what all ranks find for its part."""

    @staticmethod
    def forward(ctx: PyLayerContext, x: Tensor, group: SequenceParallelGroup, clock: StepClock) -> Tensor:
        ctx.group = group
        ctx.clock = clock
        parts: list[Tensor] = []
        clock.switch("communication")
        dist.all_gather(parts, x.contiguous(), group.process_group)
        clock.switch("forward")
        return paddle.concat(parts)

    @staticmethod
    def backward(ctx: PyLayerContext, gradient: Tensor) -> Tensor:
        total = gradient.clone()
        ctx.clock.switch("communication")
        dist.all_reduce(total, group=ctx.group.process_group)  # gloo has no reduce_scatter
        ctx.clock.switch("backward")
        return total.chunk(ctx.group.size)[ctx.group.rank].clone()


def _starts(lengths: np.ndarray) -> np.ndarray:
    """Where each run begins, if runs of these lengths are laid end to end."""
    return lengths.cumsum() - lengths


def _positions(lengths: np.ndarray) -> np.ndarray:
    """Each element's position within its run."""
    return np.arange(lengths.sum()) - np.repeat(_starts(lengths), lengths)


class SequenceShard:
    """This rank's tokens of some rows. Each row is cut into 2N equal chunks, and rank r has chunks r and 2N - 1 - r.

    An early and a late chunk together give every rank the same causal work. Chunks that run past a row's end are filled
    with its last token, which no real token sees.
    """

    def __init__(self, lengths: np.ndarray, group: SequenceParallelGroup, clock: StepClock) -> None:
        self.group = group
        self._clock = clock
        self._lengths = lengths
        chunk_count = 2 * group.size
        self._chunk_length = (lengths + chunk_count - 1) // chunk_count  # of each row
        self._row_starts = _starts(2 * self._chunk_length)  # within any rank's shard

        # This rank's chunks, two of each row.
        chunk_rows = np.repeat(np.arange(len(lengths)), 2)
        chunk_numbers = np.tile([group.rank, chunk_count - 1 - group.rank], len(lengths))
        chunk_lengths = self._chunk_length[chunk_rows]
        chunk_starts = chunk_numbers * chunk_lengths

        # This rank's tokens.
        rows = np.repeat(chunk_rows, chunk_lengths)
        positions = np.repeat(chunk_starts, chunk_lengths) + _positions(chunk_lengths)
        self.row_lengths = lengths[rows]
        self.real = positions < lengths[rows]  # false for the filling
        self.tokens = _starts(lengths)[rows] + np.minimum(positions, lengths[rows] - 1)  # their indices in the batch

        # For attention each chunk is a row of queries, whose keys are its real row up to the chunk's end.
        self.queries = Spans(chunk_lengths)
        self.keys = Spans(chunk_starts + chunk_lengths)
        key_rows = np.repeat(chunk_rows, self.keys.lengths)
        key_ranks, key_indices = self._find(key_rows, _positions(self.keys.lengths))
        self._gathered_key_indices = key_ranks * len(self.tokens) + key_indices

    def _find(self, rows: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which rank has each of these tokens, and at which index of its shard."""
        chunk_numbers, offsets = np.divmod(positions, self._chunk_length[rows])
        is_late = chunk_numbers >= self.group.size
        ranks = np.where(is_late, 2 * self.group.size - 1 - chunk_numbers, chunk_numbers)
        indices = self._row_starts[rows] + np.where(is_late, self._chunk_length[rows], 0) + offsets
        return ranks, indices

    def locate(self, wanted: np.ndarray | None) -> tuple[np.ndarray | None, np.ndarray]:
        """To get the states of the batch's `wanted` tokens, or of all: which of its own tokens this rank must run (None
        for all), and the indices at which `collect` then finds them.

        Every rank runs one token for each wanted one, so that all gather equally many. Only the owner's is kept.
        """
        rows = np.repeat(np.arange(len(self._lengths)), self._lengths)
        ranks, indices = self._find(rows, _positions(self._lengths))
        if wanted is None:
            return None, ranks * len(self.tokens) + indices
        return indices[wanted], ranks[wanted] * len(wanted) + np.arange(len(wanted))

    def collect(self, x: Tensor, indices: np.ndarray) -> Tensor:
        """These rows of all ranks' `x`, laid end to end."""
        return paddle.gather(_AllGather.apply(x, self.group, self._clock), paddle.to_tensor(indices))

    def attend(self, ops: Kernels, heads: AttentionHeads, qkv: Tensor, options: AttentionOptions) -> Tensor:
        """Causal attention for this rank's tokens."""
        q, own_kv = qkv.split([heads.query_width, heads.kv_width], axis=1)
        kv = self.collect(own_kv, self._gathered_key_indices)
        return ops.general_attention(q, kv, self.queries, self.keys, heads, options)
