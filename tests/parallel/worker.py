"""What each rank runs in test_ranks.py: `worker.py SCENARIO SETTINGS_AS_JSON`. Several runs share one launch."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from paddle_trainers.cli.main import main
from paddle_trainers.framework import paddle
from paddle_trainers.tasks.causal_lm import CausalLMTask
from paddle_trainers.trainers.llama import LlamaTrainer
from tests.faults import during_step, stop_at, terminate
from tests.runs import finetune, flags

RANK = int(os.environ["PADDLE_TRAINER_ID"])


def on_second_rank(action):
    return lambda: RANK == 1 and action()


def counting(run):
    """The number of float32 values that `run` sends to be summed over the ranks."""
    sent = []

    def spy(name):
        original = getattr(paddle.distributed, name)

        def call(tensor, *arguments, **named):
            sent.append(int(tensor.size) * (tensor.dtype == paddle.float32 and tensor.size > 1))
            return original(tensor, *arguments, **named)

        return mock.patch.object(paddle.distributed, name, call)

    with spy("all_reduce"), spy("reduce"):
        run()
    return sum(sent)


def resume(job):
    """Ends one process's run. Then each kind runs unbroken, and again with the second rank twice told to stop."""
    root, kinds = Path(job["output_dir"]), job.pop("kinds")
    finetune(job, output_dir=root / "from-one-resumed")
    for name, own in kinds.items():
        settings = {**job, **own, "output_dir": root / name}
        sent = counting(lambda settings=settings: finetune(settings))
        (root / f"{name}-sent-{RANK}").write_text(str(sent))
        settings["output_dir"] = root / f"{name}-resumed"
        for step in (2, 3):
            stop_at(step, settings, on_second_rank(terminate))
        finetune(settings)
    evaluating = {"output_dir": root / "evaluating", "evaluation_strategy": "epoch", "per_device_eval_batch_size": 2}
    interrupt_an_evaluation(job | evaluating)


def interrupt_an_evaluation(settings):
    """Only the second rank is told to stop, in the middle of its batch."""

    def evaluate_batch(*args, original=CausalLMTask.evaluate_batch, **kwargs):
        on_second_rank(terminate)()
        return original(*args, **kwargs)

    with mock.patch.object(CausalLMTask, "evaluate_batch", evaluate_batch), pytest.raises(SystemExit):
        finetune(settings)
    finetune(settings)


def wait_for_a_signal(job):
    def wait():
        (Path(job["output_dir"]) / f"waiting-{RANK}").touch()
        while not trainers[0].interruption.signal:
            time.sleep(0.05)

    trainers, train = [], LlamaTrainer.train
    spy = mock.patch.object(LlamaTrainer, "train", lambda self, *rest: trainers.append(self) or train(self, *rest))
    with spy, during_step(4, wait):
        return main(["finetune", *flags(job)])


def die(job):
    with during_step(3, on_second_rank(lambda: os.kill(os.getpid(), signal.SIGKILL))):
        return main(["finetune", *flags(job)])


def bad_row(job):
    """The second rank alone meets a token that the model lacks."""
    count = CausalLMTask.count
    spoiling = []

    def spoiled(task, batch):
        return count(task, {**batch, "input_ids": batch["input_ids"] + 1000 * len(spoiling)})

    with mock.patch.object(CausalLMTask, "count", spoiled), during_step(2, on_second_rank(lambda: spoiling.append(1))):
        return main(["finetune", *flags(job)])


if __name__ == "__main__":
    scenarios = {scenario.__name__: scenario for scenario in (resume, wait_for_a_signal, die, bad_row)}
    sys.exit(scenarios[sys.argv[1]](json.loads(sys.argv[2])))
