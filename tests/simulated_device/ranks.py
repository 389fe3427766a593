"""Starts ranks on the device, as Paddle's launcher would.

Importing Paddle and PaddleNLP takes many seconds, so one process does that, and every rank is a fork of it.
"""

import ctypes
import functools
import importlib
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from tests.simulated_device.build import build_plugin

_GRACE_SECONDS = 3  # how long the other ranks may go on after one has failed
_PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """Linux then kills this process when its parent ends, and likewise each fork of it.

    Not by SIGTERM, which a training rank only notes, and a loader's worker takes from its own parent alone.
    """
    ask = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
    ask()
    os.register_at_fork(after_in_child=ask)


def load_paddle() -> None:
    """With the plug-in. Nothing may use the device in this process, since a fork would not get its threads."""
    os.environ["CUSTOM_DEVICE_ROOT"] = str(build_plugin())
    os.environ["OMP_NUM_THREADS"] = "1"
    importlib.import_module("tests.simulated_device.disguise").put_on()
    importlib.import_module("paddle_trainers.jobs.run")


def run_ranks(count: int, work: Callable[[int], int]) -> list[int]:
    """Calls `work(rank)` in each of `count` new processes. What it returns is that rank's exit status."""
    endpoints = _free_endpoints(count)
    sys.stdout.flush()
    with tempfile.TemporaryDirectory(prefix="simulated-mailbox-") as mailbox:
        processes = []
        for rank in range(count):
            process = os.fork()
            if process == 0:
                _live_as_rank(rank, endpoints, mailbox, work)
            processes.append(process)
        return _wait_for(processes)


def send_output_to(path: Path | str, streams: tuple[int, ...] = (1, 2)) -> None:
    with open(path, "a") as file:
        for stream in streams:
            os.dup2(file.fileno(), stream)


def _free_endpoints(count: int) -> list[str]:
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    endpoints = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    for probe in probes:
        probe.close()
    return endpoints


def _live_as_rank(rank: int, endpoints: list[str], mailbox: str, work: Callable[[int], int]) -> None:
    """Never returns."""
    status = 1
    try:
        os.environ["SIMULATED_MAILBOX"] = mailbox
        _pass_on_to_children()
        if len(endpoints) > 1:
            _join(rank, endpoints)
        status = work(rank)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _pass_on_to_children() -> None:
    """For the processes that a command starts, as `bench` does, also through Paddle's launcher."""
    here = Path(__file__).parent
    folders = [here / "children", here.parents[1], os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
    os.environ.update(PADDLE_DISTRI_BACKEND="xccl", PADDLE_XCCL_BACKEND="gpu")


def _join(rank: int, endpoints: list[str]) -> None:
    from paddle_trainers.framework import paddle

    os.environ.update(
        PADDLE_MASTER=endpoints[0],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_RANK_IN_NODE=str(rank),
        PADDLE_LOCAL_RANK=str(rank),
        PADDLE_TRAINERS_NUM=str(len(endpoints)),
        PADDLE_LOCAL_SIZE=str(len(endpoints)),
        FLAGS_selected_gpus=str(rank),
    )
    paddle.distributed.parallel._global_parallel_env = None  # Paddle read the variables as it was imported
    paddle.set_device("gpu")


def _wait_for(processes: list[int]) -> list[int]:
    statuses: dict[int, int] = {}
    deadline = float("inf")
    while len(statuses) < len(processes):
        time.sleep(0.02)
        for process in set(processes) - set(statuses):
            if time.monotonic() > deadline:
                os.kill(process, signal.SIGKILL)
            ended, status = os.waitpid(process, os.WNOHANG)
            if ended:
                statuses[process] = os.waitstatus_to_exitcode(status)
        if any(statuses.values()):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return [statuses[process] for process in processes]
