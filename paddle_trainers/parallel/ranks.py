"""What ranks tell each other. With one process each call returns at once. Every rank must make the same calls."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from paddle_trainers import sums
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.parallel import gloo

T = TypeVar("T")
dist = paddle.distributed

gloo.mend_groups()  # on import, since stock TrainingArguments make the groups before any trainer exists


def add_up(values: Sequence[sums.Sum]) -> list[float]:
    """Each value summed over the ranks."""
    if dist.get_world_size() == 1:
        return sums.read(values)
    tensor = sums.as_tensor(values)
    dist.all_reduce(tensor)
    return tensor.tolist()


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    if dist.get_world_size() == 1:
        return [value]
    values: list[T] = []
    dist.all_gather_object(values, value)
    return values


def together(action: Callable[[], T]) -> list[T]:
    """Every rank's result of `action`. A UserError on any rank is raised on all, so that none is left waiting."""
    if dist.get_world_size() == 1:
        return [action()]
    outcome: T | UserError
    try:
        outcome = action()
    except UserError as error:
        outcome = error
    results = []
    for result in gather(outcome):
        if isinstance(result, UserError):
            raise result
        results.append(result)
    return results


def on_first_rank(action: Callable[[], T]) -> T:
    """Runs `action` on rank 0, and gives every rank its result or its UserError."""
    results = together(lambda: action() if dist.get_rank() == 0 else None)
    return cast(T, results[0])


def on_every_rank(read: Callable[[], T]) -> T:
    """This rank's own result of `read`. If it fails on any rank, it fails on all."""
    results: list[T] = []
    together(lambda: results.append(read()))
    return results[0]


def any_rank(value: bool) -> bool:
    return add_up([value])[0] > 0


def prepare_clean_exit() -> None:
    """For the store that Paddle runs on rank 0."""
    if dist.get_world_size() == 1 or dist.get_rank() != 0 or not dist.is_initialized():
        return
    endpoint = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0]
    host, _, port = endpoint.rpartition(":")
    gloo.hang_up_once(host, int(port))
