"""Sequence parallelism: a team of ranks gets one batch, and each runs a share of every row's tokens.

Attention is the only step that looks across tokens. For it the team gathers its keys and values, which asks nothing of
the head count and needs only all_gather and all_reduce.
"""

import socket
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels
from paddle_trainers.kernels.operands import Attending, Heads, Spans
from paddle_trainers.parallel.ranks import gather
from paddle_trainers.timing import StepClock

T = TypeVar("T")
Tensor: TypeAlias = paddle.Tensor
dist = paddle.distributed


@dataclass(frozen=True)
class SequenceParallelGroup:
    """`size` neighbouring ranks, among which this one is number `rank`."""

    size: int
    rank: int
    group: Any

    def gather(self, value: T) -> list[T]:
        values: list[T] = []
        dist.all_gather_object(values, value, self.group)
        return values


def _gloo_group(members: list[int]) -> Any:
    """Paddle's `new_group` files all gloo groups' addresses under the same keys, so ranks dial the wrong ones.

    This group meets in a store of its own, on a free port of its first rank.
    """
    from paddle.distributed.collective import _new_ring_id
    from paddle.distributed.communication.group import Group

    with socket.socket() as probe:  # held until every rank has one, so that no two are the same
        probe.bind((dist.ParallelEnv().current_endpoint.rpartition(":")[0], 0))
        host, port = gather(probe.getsockname())[members[0]]
    core, rank, number = paddle.base.core, members.index(dist.get_rank()), _new_ring_id()
    store = core.TCPStore(host, port, rank == 0, len(members))
    return Group(rank, number, members, core.ProcessGroupGloo.create(store, rank, len(members), number))


@cache
def _team(size: int) -> SequenceParallelGroup:
    ranks, rank = dist.get_world_size(), dist.get_rank()
    if size < ranks and dist.get_backend().lower() == "gloo":
        return SequenceParallelGroup(
            size, rank % size, _gloo_group(list(range(rank - rank % size, rank - rank % size + size)))
        )
    # Every rank must take part in making every group.
    groups = [dist.new_group(list(range(i, i + size))) for i in range(0, ranks, size)] if size < ranks else [None]
    return SequenceParallelGroup(size, rank % size, groups[rank // size])


def sequence_parallel_group(args: Any) -> SequenceParallelGroup | None:
    """None without sequence parallelism."""
    size = getattr(args, "sequence_parallel_size", 1)
    if size > 1 and args.dataset_world_size * size != dist.get_world_size():
        raise UserError("sequence_parallel_size works only as a key of FinetuneArguments. Use that class.")
    return _team(size) if size > 1 else None


class _AllGather(paddle.autograd.PyLayer):
    """The ranks' tensors end to end. A rank's gradient is the sum of what all ranks find for its part."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sequence_group: SequenceParallelGroup, clock: StepClock) -> Tensor:
        ctx.sequence_group, ctx.clock = sequence_group, clock
        parts: list[Tensor] = []
        clock.switch("communication")
        dist.all_gather(parts, x.contiguous(), sequence_group.group)
        clock.switch("forward")
        return paddle.concat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone()
        ctx.clock.switch("communication")
        dist.all_reduce(total, group=ctx.sequence_group.group)  # gloo has no reduce_scatter
        ctx.clock.switch("backward")
        return total.chunk(ctx.sequence_group.size)[ctx.sequence_group.rank].clone()


def _steps(counts: np.ndarray) -> np.ndarray:
    """0 to each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


class SequenceShard:
    """This rank's tokens of some rows. Each row is cut into 2N equal chunks, and rank r has chunks r and 2N - 1 - r.

    An early and a late chunk together give every rank the same causal work. Chunks that run past a row's end are filled
    with its last token, which no real token sees. `tokens` has each of this rank's tokens' number among all of them.
    """

    def __init__(self, lengths: np.ndarray, sequence_group: SequenceParallelGroup, clock: StepClock) -> None:
        self.sequence_group, self._clock, self._lengths, chunks = (
            sequence_group,
            clock,
            lengths,
            2 * sequence_group.size,
        )
        self._chunk = -(-lengths // chunks)
        self._starts = 2 * (self._chunk.cumsum() - self._chunk)
        rows, numbers = (
            np.repeat(np.arange(len(lengths)), 2),
            np.tile([sequence_group.rank, chunks - 1 - sequence_group.rank], len(lengths)),
        )
        sizes = self._chunk[rows]
        own_rows, positions = np.repeat(rows, sizes), np.repeat(numbers * sizes, sizes) + _steps(sizes)
        self.real = positions < lengths[own_rows]
        self.tokens = (lengths.cumsum() - lengths)[own_rows] + np.minimum(positions, lengths[own_rows] - 1)
        self.queries, self.keys = Spans(sizes), Spans((numbers + 1) * sizes)
        owners, places = self._find(np.repeat(rows, self.keys.lengths), _steps(self.keys.lengths))
        self.key_places = owners * len(self.tokens) + places

    def _find(self, rows: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which rank has each of these tokens, and where among its own."""
        numbers, steps = np.divmod(positions, self._chunk[rows])
        late = numbers >= self.sequence_group.size
        owners = np.where(late, 2 * self.sequence_group.size - 1 - numbers, numbers)
        return owners, self._starts[rows] + late * self._chunk[rows] + steps

    def locate(self, wanted: np.ndarray | None) -> tuple[np.ndarray | None, np.ndarray]:
        """For the states of `wanted` tokens, or of all: which own tokens to run, and the `places` for `collect`."""
        owners, places = self._find(np.repeat(np.arange(len(self._lengths)), self._lengths), _steps(self._lengths))
        if wanted is None:
            return None, owners * len(self.tokens) + places
        return places[wanted], owners[wanted] * len(wanted) + np.arange(len(wanted))

    def collect(self, x: Tensor, places: np.ndarray) -> Tensor:
        """These rows of all ranks' `x`, laid end to end."""
        return paddle.gather(_AllGather.apply(x, self.sequence_group, self._clock), paddle.to_tensor(places))

    def attend(self, ops: Kernels, heads: Heads, qkv: Tensor) -> Tensor:
        """Each own chunk attends to its row up to the chunk's end."""
        q, kv = qkv.split([heads.query_width, heads.cache_width], axis=1)
        options = Attending(heads.size**-0.5, causal=True)
        return ops.general_attention(q, self.collect(kv, self.key_places), self.queries, self.keys, heads, options)
