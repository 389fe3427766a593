"""Random commands and interruptions on one folder. After each, what the folder holds must belong together.

A ledger notes each step and each evaluation as it happens, under the weights that it led to or was made of.
"""

import json
import os
import random
import signal
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from unittest import mock

import pytest

from paddle_trainers.checkpoint.manifest import checkpoint_steps, verify
from paddle_trainers.cli.main import main
from paddle_trainers.tasks.causal_lm import CausalLMTask
from paddle_trainers.trainers.base import BaseTrainer
from tests.faults import Crash, crash, during_step
from tests.runs import curve, flags, json_lines, results, weights

SEEDS = range(int(os.environ.get("COMMAND_SEQUENCES", "3")))
COMMANDS = 14
SETTINGS = ("learning_rate", "max_steps")


def mark(model):
    return model.llama.norm.weight.numpy().tobytes()


@dataclass
class Ledger:
    losses: dict = field(default_factory=dict)  # of every step that led to these weights
    settings: dict = field(default_factory=dict)  # under which the last of them was taken
    train_loss: dict = field(default_factory=dict)
    eval_loss: dict = field(default_factory=dict)
    texts: dict = field(default_factory=dict)

    def watch(self, monkeypatch):
        before_update, close_step, evaluate = BaseTrainer.before_update, BaseTrainer._close_step, BaseTrainer.evaluate
        starts = []

        def noted_update(trainer):
            starts.append(mark(trainer.model))
            before_update(trainer)

        def noted_step(trainer):
            close_step(trainer)
            now = mark(trainer.model)
            self.losses[now] = [*self.losses.get(starts[-1], []), trainer.step_totals.loss]
            self.train_loss[now] = trainer.progress.whole.loss
            self.settings.setdefault(now, []).append({key: getattr(trainer.args, key) for key in SETTINGS})

        def noted_evaluation(trainer, *args, **kwargs):
            metrics = evaluate(trainer, *args, **kwargs)
            self.eval_loss[mark(trainer.model)] = metrics["eval_loss"]
            self.texts[mark(trainer.model)] = json_lines(trainer.record_file("eval"))
            return metrics

        monkeypatch.setattr(BaseTrainer, "before_update", noted_update)
        monkeypatch.setattr(BaseTrainer, "_close_step", noted_step)
        monkeypatch.setattr(BaseTrainer, "evaluate", noted_evaluation)

    def check(self, run):
        """Returns the mark of the final weights, if there are any."""
        log = run / "in-progress" if (run / "in-progress/metrics.jsonl").exists() else run
        for step in checkpoint_steps(run):
            assert self.losses[mark_in(run / f"checkpoint-{step}")] == curve(log, "loss")[:step]
        if not (run / "manifest.json").exists():
            return None
        final = mark_in(run)
        assert curve(run, "loss") == self.losses[final] and verify(run)["step"] == len(self.losses[final])
        recorded = json.loads((run / "training_args.json").read_text())
        assert {key: recorded[key] for key in SETTINGS} in self.settings[final]
        assert results(run)["train_loss"] == self.train_loss[final]
        if "eval_loss" in results(run):
            assert results(run)["eval_loss"] == self.eval_loss[final] == curve(run, "eval_loss")[-1]
        if (run / "generated_output.json").exists():
            assert json_lines(run / "generated_output.json") == self.texts.get(final)
        return final


def mark_in(folder):
    return weights(folder)["llama.norm.weight"].tobytes()


def draw_command(draw, last, run):
    """Mostly the last training again, or a small change of it."""
    command = {
        key: value for key, value in last.items() if key not in ("overwrite_output_dir", "resume_from_checkpoint")
    }
    steps = checkpoint_steps(run)
    changes = [
        {},
        {},
        {"max_steps": last["max_steps"] + 1},
        {"max_steps": last["max_steps"] + 2},
        {"max_steps": last["max_steps"] + 3, "evaluation_strategy": "steps"},
        {"max_steps": max(last["max_steps"] - 2, 2)},
        {"learning_rate": draw.choice([1e-3, 1e-2])},
        {"overwrite_output_dir": True, "max_steps": 3},
        {"resume_from_checkpoint": run / f"checkpoint-{draw.choice(steps or [2])}"},
        {"evaluation_strategy": draw.choice(["no", "steps"]), "do_eval": draw.random() < 0.5},
        {"benchmark": True},
        {"do_train": False, "do_eval": True, "model_name_or_path": draw.choice([run, last["model_name_or_path"]])},
    ]
    for change in draw.sample(changes, draw.choice([1, 1, 2])):
        command |= change
    return command


def at_call(owner, name, number, action):
    original = getattr(owner, name)
    calls = count(1)

    def call(*args, **kwargs):
        if next(calls) == number:
            action()
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, call)


def draw_faults(draw, command):
    def interrupt():
        signal.raise_signal(signal.SIGINT)

    action = draw.choice([interrupt, crash])
    faults = [
        during_step(command["max_steps"] - draw.randint(0, 2), action),
        at_call(CausalLMTask, "evaluate_batch", draw.randint(1, 2), action),
        at_call(os, "replace", draw.randint(1, 40), action),
    ]
    return [draw.choice(faults)] if draw.random() < 0.6 else []


def play(command, faults):
    """Its exit status, or None after a crash."""
    with ExitStack() as stack, suppress(Crash):
        for fault in faults:
            stack.enter_context(fault)
        return main(["finetune", *flags(command)])
    return None


@pytest.mark.parametrize("seed", SEEDS)
def test_weights_settings_log_and_scores_belong_together_after_any_commands(job, monkeypatch, seed):
    draw = random.Random(seed)
    run = job["output_dir"]
    ledger = Ledger()
    ledger.watch(monkeypatch)
    monkeypatch.setattr("paddle_trainers.callbacks.benchmark.matmul_rate", lambda dtype: None)  # which takes a while
    training = {
        **job,
        "max_steps": 3,
        "save_steps": 2,
        "eval_steps": 2,
        "do_eval": True,
        "eval_with_do_generation": True,
    }
    final = None
    for _ in range(COMMANDS):
        command = draw_command(draw, training, run)
        trains = command["do_train"] and not command.get("benchmark")
        is_longer = final and command["max_steps"] > len(ledger.losses[final]) and checkpoint_steps(run)
        may_replace = trains and (is_longer or command.get("overwrite_output_dir"))
        faults = draw_faults(draw, command)
        status = play(command, faults)
        print("played", status, faults, {key: value for key, value in command.items() if training.get(key) != value})
        before, final = final, ledger.check(run)
        assert may_replace or before in (None, final)
        if trains and status in (0, 130):
            training = command
        if trains and status == 0:
            assert len(ledger.losses[final]) == command["max_steps"]
            assert ledger.settings[final][-1]["learning_rate"] == command["learning_rate"]
