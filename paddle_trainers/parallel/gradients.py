"""Averages the ranks' gradients, for data parallelism and for sharding stages 1 and 2.

The parameters are cut into buckets, in the order in which a backward pass finishes them. Every rank sends every
bucket in that order, each as soon as the pass has gone beyond it, so sending overlaps the rest of the pass.

With sharding, a bucket's average goes to one rank, its owner. The others keep no gradient for it, so their optimizers
pass it over and keep no state for it. After the update the owner hands out the new weights.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias, TypeVar

from paddle_trainers.framework import paddle
from paddle_trainers.parallel import ranks

# isort: split
from paddle.distributed.communication.group import Group

Tensor: TypeAlias = paddle.Tensor
Owner = TypeVar("Owner")
dist = paddle.distributed

BUCKET_ELEMENTS = 2**24
_BUCKETS_A_RANK = 8  # at least, so that the owners get about equal shares
_MOST_IN_FLIGHT = 2  # each holds its memory


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def _after_each_gradient(parameter: Tensor, owner: Owner, handle: Callable[[Owner, str], None]) -> None:
    """Calls `handle(owner, parameter.name)` for as long as `owner` exists. Paddle cannot remove such a hook."""
    reference = weakref.ref(owner)
    name = parameter.name

    def hook() -> None:
        alive = reference()
        if alive is not None:
            handle(alive, name)

    parameter._register_backward_hook(hook)


class Float32Gradients:
    """While this exists, the parameters' gradients are added up in float32."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = {each.name: each for each in parameters if each.dtype != paddle.float32}
        for parameter in self.parameters.values():
            _after_each_gradient(parameter, self, Float32Gradients._widen)

    def _widen(self, name: str) -> None:
        parameter = self.parameters[name]
        if parameter.grad is not None and parameter.grad.dtype != paddle.float32:
            paddle.base.core.eager.set_master_grads([parameter])


@dataclass
class _Bucket:
    parameters: list[Tensor] = field(default_factory=list)
    size: int = 0
    owner: int = 0  # a rank within the group that shards
    total: Tensor | None = None  # the averages that have arrived in this step, end to end
    late: Tensor | None = None  # this rank's gradients that missed the step's last sending


def _make_buckets(parameters: Sequence[Tensor], world_size: int, owners: int) -> list[_Bucket]:
    limit = min(BUCKET_ELEMENTS, sum(map(_size, parameters)) // (_BUCKETS_A_RANK * world_size))
    buckets: list[_Bucket] = []
    for parameter in reversed(parameters):
        fits = bool(buckets) and buckets[-1].size + _size(parameter) <= limit
        if not fits or buckets[-1].parameters[0].dtype != parameter.dtype:
            buckets.append(_Bucket())
        buckets[-1].parameters.append(parameter)
        buckets[-1].size += _size(parameter)
    shares = [0] * owners
    for bucket in sorted(buckets, key=lambda bucket: -bucket.size):
        bucket.owner = shares.index(min(shares))
        shares[bucket.owner] += bucket.size
    return buckets


class GradientExchange:
    """For one training run. Every rank makes the same calls, whatever its backward passes were, if it had any.

    `shards` are the ranks that share the parameters out, if any do, and `copies` those that then own the same ones.
    With `float32`, the gradients of half-precision parameters are sent in float32.
    """

    def __init__(self, parameters: Sequence[Tensor], shards: Group | None, copies: Group | None, float32: bool) -> None:
        self.shards = shards
        self.copies = copies
        self.float32 = float32
        self.world_size = dist.get_world_size()
        self.buckets = _make_buckets(parameters, self.world_size, shards.nranks if shards else 1)
        self._sent = 0  # how many buckets, in this exchange
        self._waiting_for: list[set[str]] = []  # while overlapping: each bucket's parameters that have no gradient yet
        self._in_flight: deque[tuple[_Bucket, Tensor, Callable[[], object]]] = deque()
        for number, bucket in enumerate(self.buckets):
            for parameter in bucket.parameters:
                _after_each_gradient(parameter, self, partial(GradientExchange._on_gradient, number=number))

    def _is_mine(self, bucket: _Bucket) -> bool:
        return self.shards is None or bucket.owner == self.shards.rank

    def own_parameters(self) -> list[Tensor]:
        return [parameter for bucket in self.buckets if self._is_mine(bucket) for parameter in bucket.parameters]

    # Sending

    @contextmanager
    def sending(self, *, overlap: bool) -> Iterator[None]:
        """Sends all gradients so far, and those of the block. With `overlap`, the block may not talk to other ranks."""
        self._sent = 0
        if overlap:
            self._waiting_for = [{parameter.name for parameter in bucket.parameters} for bucket in self.buckets]
        try:
            yield
        finally:
            self._waiting_for = []
        while self._sent < len(self.buckets):
            self._send_next()

    def _on_gradient(self, name: str, number: int) -> None:
        if not self._waiting_for:
            return
        self._waiting_for[number].discard(name)
        # Only earlier buckets go: a head gets its gradient in pieces, one for each chunk of logits.
        while self._sent < number and not self._waiting_for[self._sent]:
            self._send_next()

    @paddle.no_grad()
    def _send_next(self) -> None:
        bucket = self.buckets[self._sent]
        self._sent += 1
        with paddle.amp.auto_cast(False):
            self._send(bucket, self._take_gradients(bucket))

    def _send(self, bucket: _Bucket, flat: Tensor) -> None:
        flat.scale_(1 / self.world_size)
        if self.shards is None:
            task = dist.all_reduce(flat, sync_op=False)
        else:
            task = dist.reduce(flat, self.shards.ranks[bucket.owner], group=self.shards, sync_op=False)
        self._in_flight.append((bucket, flat, task.wait))
        self._receive(leave=_MOST_IN_FLIGHT)

    def _dtype(self, parameter: Tensor) -> paddle.dtype:
        return paddle.float32 if self.float32 else parameter.dtype

    def _take_gradients(self, bucket: _Bucket) -> Tensor:
        """End to end. The parameters are left without any."""
        pieces = []
        for parameter in bucket.parameters:
            if parameter.grad is None:
                pieces.append(paddle.zeros([_size(parameter)], self._dtype(parameter)))
            else:
                pieces.append(parameter.grad.astype(self._dtype(parameter)).reshape([-1]))
        flat = paddle.concat(pieces)
        for parameter in bucket.parameters:
            parameter.clear_gradient(False)
        return flat

    def _receive(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            bucket, flat, wait = self._in_flight.popleft()
            wait()
            if self._is_mine(bucket):
                bucket.total = flat if bucket.total is None else bucket.total.add_(flat)

    # The step's end

    @paddle.no_grad()
    def finish(self) -> None:
        """Gives the own parameters their averaged gradients. Check `has_late` on all ranks before using them."""
        self._receive(leave=0)
        for bucket in self.buckets:
            if any(parameter.grad is not None for parameter in bucket.parameters):
                bucket.late = self._take_gradients(bucket)
        self._hand_over()

    def has_late(self) -> bool:
        """Whether a gradient came after its bucket had left, as that of a weight that several layers share may."""
        return any(bucket.late is not None for bucket in self.buckets)

    @paddle.no_grad()
    def add_late(self) -> None:
        counts = ranks.add_up([float(bucket.late is not None) for bucket in self.buckets])
        for bucket, count in zip(self.buckets, counts, strict=True):
            if count:
                dtype = self._dtype(bucket.parameters[0])
                self._send(bucket, paddle.zeros([bucket.size], dtype) if bucket.late is None else bucket.late)
                bucket.late = None
        self._receive(leave=0)
        self._hand_over()

    def _hand_over(self) -> None:
        for bucket in self.buckets:
            total = bucket.total
            bucket.total = None
            if total is None:
                continue
            if self.copies is not None:
                dist.all_reduce(total, group=self.copies)
            start = 0
            for parameter in bucket.parameters:
                gradient = total[start : start + _size(parameter)].reshape(parameter.shape)
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
                start += _size(parameter)

    def report_overflow(self) -> None:
        """Makes this rank's loss scaler skip the step, wherever the gradient that overflowed is."""
        parameter = min((each for bucket in self.buckets for each in bucket.parameters), key=_size)
        parameter.clear_gradient(False)
        parameter.grad = paddle.full_like(parameter, math.inf)

    @paddle.no_grad()
    def share_weights(self) -> None:
        """After the update."""
        if self.shards is None:
            return
        tasks = [
            dist.broadcast(parameter, self.shards.ranks[bucket.owner], self.shards, sync_op=False)
            for bucket in reversed(self.buckets)
            for parameter in bucket.parameters
        ]
        for task in tasks:
            task.wait()
