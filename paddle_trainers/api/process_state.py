"""A run changes the state of its process, which a command then ends. A program or a notebook goes on."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from paddle_trainers.config.inherited import SECRET_KEYS
from paddle_trainers.console import own_notices
from paddle_trainers.data.tokenizer.text_tokenizer import PARALLELISM_VARIABLE
from paddle_trainers.framework import paddle
from paddle_trainers.parallel import process


@contextmanager
def as_in_a_new_process() -> Iterator[None]:
    """The block begins with what a command begins with, and leaves the caller's state as it found it."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(paddle.set_rng_state, paddle.get_rng_state())
        restore.callback(paddle.set_device, paddle.get_device())
        restore.callback(paddle.set_default_dtype, paddle.get_default_dtype())
        restore.callback(process.use_threads, process.threads_in_use())
        for name in (PARALLELISM_VARIABLE, *SECRET_KEYS.values()):
            restore.callback(_set_variable, name, os.environ.get(name))
        os.environ.setdefault(PARALLELISM_VARIABLE, "false")  # or a loader's workers would warn
        paddle.set_default_dtype("float32")
        with own_notices(), paddle.set_grad_enabled(True):
            yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
