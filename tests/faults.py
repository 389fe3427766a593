"""Things that go wrong at a chosen step of a run."""

import signal
from contextlib import contextmanager
from unittest import mock

import pytest

from paddle_trainers.trainers.base import BaseTrainer
from tests.runs import curve, finetune, scores, weight_gap


@contextmanager
def during_step(step, action):
    """Calls `action` just before that step's update."""
    original = BaseTrainer.before_update

    def before_update(trainer):
        if trainer.state.global_step + 1 == step:
            action()
        original(trainer)

    with mock.patch.object(BaseTrainer, "before_update", before_update):
        yield


def terminate():
    signal.raise_signal(signal.SIGTERM)


def stop_at(step, settings, action=terminate, **changes):
    """Runs the command until SIGTERM comes in that step."""
    with during_step(step, action), pytest.raises(SystemExit) as stopped:
        finetune(settings, **changes)
    assert stopped.value.code == 128 + signal.SIGTERM


class Crash(BaseException):
    """The process ends with no chance to save."""


def crash():
    raise Crash


def crash_at(step, settings, **changes):
    with during_step(step, crash), pytest.raises(Crash):
        finetune(settings, **changes)


def assert_same_run(first, second):
    """To the last bit."""
    keys = ("loss", "step", "epoch", "learning_rate", "grad_norm")
    assert curve(first, *keys) == curve(second, *keys) != []
    assert curve(first, "eval_loss", "step") == curve(second, "eval_loss", "step")
    assert scores(first) == scores(second)
    assert weight_gap(first, second) == 0
