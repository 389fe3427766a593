"""A run's output folder: its lock, and how checkpoints and final weights appear in it and leave it."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from paddle_trainers.checkpoint.manifest import (
    OPTIMIZER_PREFIX,
    FileEntries,
    check_files,
    checkpoint_folder,
    checkpoint_steps,
    describe_file,
    write_manifest,
)
from paddle_trainers.checkpoint.run_folder import RunFolder
from paddle_trainers.console import is_first_rank
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.parallel.ranks import on_first_rank, together
from paddle_trainers.run_files import order_of_arrival
from paddle_trainers.storage import PARTIAL_SUFFIX, discard, hidden_beside, remove, sync_entry, writing

# Writes this rank's files into the folder that it is given. It may return the entries of some of them.
WriteFiles = Callable[[Path], FileEntries | None]


@contextmanager
def exclusive(output_dir: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. The system lifts the lock when its holder ends, however it ends."""
    locks: list[FileLock] = []

    def acquire() -> None:
        with writing(output_dir):
            output_dir.mkdir(parents=True, exist_ok=True)
            lock = FileLock(output_dir.resolve() / ".lock", blocking=False, is_singleton=True)
            try:
                lock.acquire()
            except Timeout:
                raise UserError(
                    f"Another run is using {output_dir}. Wait for it, or choose another output_dir."
                ) from None
        locks.append(lock)
        if lock.lock_counter == 1:
            for leftover in output_dir.glob(f".*{PARTIAL_SUFFIX}"):
                remove(leftover)

    on_first_rank(acquire)
    try:
        yield
    finally:
        for lock in locks:
            lock.release()


def check_on_all_ranks(folder: Path, entries: FileEntries) -> None:
    """As `check_files`, with the files dealt out. A rank gets its own shard of the optimizer, which it reads next."""
    rank = paddle.distributed.get_rank()
    ranks = paddle.distributed.get_world_size()
    names = sorted(entries, key=lambda name: (not name.startswith(OPTIMIZER_PREFIX), len(name), name))
    together(lambda: check_files(folder, {name: entries[name] for name in names[rank::ranks]}))


def require_shared(output_dir: Path) -> None:
    """Each rank reads checkpoints, and with sharding writes a part of them."""
    marker = on_first_rank(lambda: hidden_beside(output_dir / "shared").name)
    on_first_rank(lambda: (output_dir / marker).touch())

    def check() -> None:
        if not output_dir.is_dir() or marker not in os.listdir(output_dir):
            raise UserError(f"The ranks do not all see the same {output_dir}. Put output_dir on a shared file system.")

    try:
        together(check)
    finally:
        remove(output_dir / marker)


@contextmanager
def _written(target: Path, inside: Path, write: WriteFiles, facts: Mapping[str, Any]) -> Iterator[Path]:
    """A hidden folder that holds every rank's files, synced, and their manifest."""
    partial = inside / on_first_rank(lambda: hidden_beside(target).name)

    mine = partial / f"rank-{uuid.uuid4().hex}"

    def make_mine() -> None:
        with writing(target):
            mine.mkdir(parents=True)

    def write_mine() -> FileEntries:
        with writing(target):
            known = write(mine) or {}
            files = {}
            for path in sorted(mine.iterdir()):
                sync_entry(path)
                files[path.name] = known.get(path.name) or describe_file(path)
                path.replace(partial / path.name)
            mine.rmdir()
        return files

    try:
        together(make_mine)  # `write` may talk to the other ranks, so all begin it or none
        files = {name: entry for listed in together(write_mine) for name, entry in listed.items()}
        on_first_rank(lambda: write_manifest(partial, files, facts))
        yield partial
    finally:
        if is_first_rank():
            remove(partial)


def publish_checkpoint(target: Path, write: WriteFiles, facts: Mapping[str, Any]) -> None:
    def rename() -> None:
        if target.exists():
            discard(target)
        with writing(target):
            partial.rename(target)
            sync_entry(target.parent)

    with _written(target, target.parent, write, {**facts, "kind": "checkpoint"}) as partial:
        on_first_rank(rename)


def publish_result(folder: Path, write: WriteFiles, facts: Mapping[str, Any], *, with_outputs: bool = False) -> None:
    """Final weights share their folder with other files, so the old manifest goes first and the new one comes last."""

    def move_in() -> None:
        has_whole_model = any(partial.glob("model*.safetensors"))
        RunFolder(folder).discard_result(with_outputs=with_outputs, also_paddlenlps=has_whole_model)
        with writing(folder):
            for path in sorted(partial.iterdir(), key=order_of_arrival):
                path.replace(folder / path.name)
            sync_entry(folder)

    with _written(folder / "weights", folder, write, {**facts, "kind": "result"}) as partial:
        on_first_rank(move_in)


def rotate(output_dir: Path, limit: int | None, newest: int, best: int | None) -> None:
    """Deletes the oldest checkpoints beyond `limit`. The newest and the best always stay."""
    steps = [step for step in checkpoint_steps(output_dir) if step <= newest]
    excess = len(steps) - limit if limit and limit > 0 else 0
    for step in [step for step in steps if step not in (newest, best)][: max(excess, 0)]:
        discard(checkpoint_folder(output_dir, step))
