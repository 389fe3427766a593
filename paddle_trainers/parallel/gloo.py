"""Mends how Paddle makes a group of CPU ranks, which talk through the gloo library.

A gloo rank gives up on another after 30 s, which one generation, save or upload can take, and Paddle has no setting
for that. Paddle also files every group's addresses under the same keys, so a second group dials the first one's.
"""

import ctypes
import socket
from datetime import timedelta
from functools import cache
from typing import TypeAlias

import psutil

from paddle_trainers.console import notice
from paddle_trainers.framework import paddle

core = paddle.base.core
Store: TypeAlias = paddle.base.core.TCPStore

# A rank that dies closes its connections, which ends the others' wait at once. This only ends a deadlock.
PATIENCE = timedelta(days=1)
# A machine that vanishes closes nothing. The system finds that out after a minute without an answer to its probes.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

# ProcessGroupGloo::GetCommContext() and gloo::Context::setTimeout(milliseconds), as the linker names them.
_GET_COMM_CONTEXT = "_ZN6paddle11distributed16ProcessGroupGloo14GetCommContextEv"
_SET_TIMEOUT = "_ZN4gloo7Context10setTimeoutENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"


class _CommContext(ctypes.Structure):
    """The start of GlooCommContext, as in Paddle's gloo_comm_context.h."""

    _fields_ = [("vtable", ctypes.c_void_p), ("rank", ctypes.c_int), ("size", ctypes.c_int), ("gloo", ctypes.c_void_p)]


@cache
def mend_groups() -> None:
    """For every group that is made from now on, by us, by PaddleNLP or by Paddle's fleet."""
    if not hasattr(core, "ProcessGroupGloo"):  # Paddle is built without it for some systems
        return
    create = core.ProcessGroupGloo.create

    def create_mended(store: Store, rank: int, size: int, group_id: int = 0) -> "paddle.base.core.ProcessGroupGloo":
        if group_id != 0:
            store = _own_store(store, rank, group_id)
        earlier = _connections()
        group = create(store, rank, size, group_id)
        for descriptor in _connections() - earlier:
            _keep_alive(descriptor)
        _set_timeout(group, PATIENCE)
        return group

    core.ProcessGroupGloo.create = staticmethod(create_mended)


def hang_up_once(host: str, port: int) -> None:
    """Connects to a store that this process runs, and hangs up.

    The store sets up a log statement at its first hang-up, under a lock of glog's. If that hang-up were another rank's
    exit, this rank's own exit could have destroyed the lock by then, and the finished run would abort.
    """
    socket.create_connection((host, port)).close()


def _own_store(shared: Store, rank: int, group_id: int) -> Store:
    """A store for one group alone. Its first rank runs it, and leaves the address in the shared one."""
    key = f"store-of-group-{group_id}"
    if rank != 0:
        host, _, port = shared.get(key).decode().rpartition(":")
        return core.TCPStore(host, int(port), is_master=False, world_size=0)
    host = paddle.distributed.ParallelEnv().current_endpoint.rpartition(":")[0]
    with socket.create_server(("", 0)) as probe:
        free_port = probe.getsockname()[1]
    store = core.TCPStore(host, free_port, is_master=True, world_size=0)  # with 0 it waits for nobody
    hang_up_once(host, free_port)
    shared.set(key, f"{host}:{free_port}")
    return store


def _connections() -> set[int]:
    connections = psutil.Process().net_connections("tcp")
    return {connection.fd for connection in connections if connection.status == psutil.CONN_ESTABLISHED}


def _keep_alive(descriptor: int) -> None:
    with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def _set_timeout(group: "paddle.base.core.ProcessGroupGloo", timeout: timedelta) -> None:
    """Paddle's library exports both functions, and gives Python neither."""
    library = ctypes.CDLL(core.libpaddle.__file__)
    try:
        get_comm_context = library[_GET_COMM_CONTEXT]
        set_timeout = library[_SET_TIMEOUT]
    except AttributeError:
        notice(
            f"With Paddle {paddle.__version__}, a CPU rank waits only 30 s for another. Paddle 3.3 has no such limit."
        )
        return
    get_comm_context.restype = ctypes.POINTER(_CommContext)
    # pybind11 keeps the address of the C++ object right after Python's own header.
    native_group = ctypes.c_void_p.from_address(id(group) + object.__basicsize__)
    context = get_comm_context(native_group).contents
    assert (context.rank, context.size) == (group.rank(), group.size()), "GlooCommContext has another layout"
    set_timeout(ctypes.c_void_p(context.gloo), ctypes.c_int64(timeout // timedelta(milliseconds=1)))
