"""Whatever ends a run, and whenever, its training is saved first."""

import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest

from paddle_trainers import FinetuneArguments, LlamaTrainer, load_model
from paddle_trainers.checkpoint import contents
from paddle_trainers.checkpoint.manifest import checkpoint_steps, verify
from paddle_trainers.tasks.causal_lm import CausalLMTask
from paddle_trainers.tasks.text_outputs import TextScorer
from paddle_trainers.trainers.events import OnEvent
from tests.faults import assert_same_run, during_step, terminate
from tests.runs import ROOT, SCRIPT, curve, finetune, flags, results, weight_gap


def status_of(job, **changes):
    try:
        finetune(job, status=130, **changes)
    except SystemExit as stop:
        return stop.code
    return 130


@pytest.mark.parametrize(
    ("make_output", "number", "status"),
    [(os.pipe, None, 141), (os.pipe, signal.SIGINT, 130), (pty.openpty, signal.SIGHUP, 129)],
    ids=["a closed pipe", "Ctrl-C ends tee too", "the terminal hangs up"],
)
def test_a_run_that_loses_its_output_saves(job, monkeypatch, make_output, number, status):
    reader, writer = make_output()

    def lose_output():
        os.close(reader)
        if number:
            signal.raise_signal(number)

    with open(writer, "w") as output, monkeypatch.context() as patch, during_step(2, lose_output):
        patch.setattr(sys, "stdout", output)
        patch.setattr(sys, "stderr", output)
        assert status_of(job) == status
    assert checkpoint_steps(job["output_dir"]) == [2]


def test_a_signal_to_every_process_of_the_job_saves_though_it_has_loader_workers(job):
    def signal_all():
        workers = multiprocessing.active_children()
        assert len(workers) >= 2
        for worker in workers:
            subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}"], check=True)
        time.sleep(0.5)
        terminate()

    with during_step(2, signal_all):
        assert status_of(job, dataloader_num_workers=2) == 143
    assert checkpoint_steps(job["output_dir"]) == [2]
    for worker in multiprocessing.active_children():  # as Python does at its exit
        worker.terminate()
        worker.join(30)
        assert not worker.is_alive()


def test_loader_workers_end_with_a_run_that_is_killed(job):
    command = [sys.executable, SCRIPT, *flags({**job, "dataloader_num_workers": 1, "max_steps": 100_000})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as run:
        next(line for line in run.stdout if line.startswith("global step"))
        workers = psutil.Process(run.pid).children()
        run.kill()
    assert workers
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []


def test_under_nohup_a_hangup_does_nothing(job):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with during_step(1, lambda: signal.raise_signal(signal.SIGHUP)):
            assert verify(finetune(job, max_steps=2))["step"] == 2
    finally:
        signal.signal(signal.SIGHUP, before)


def test_sigterm_during_the_final_save_waits_for_it(job, tmp_path):
    def save_weights(*args, original=contents.save_weights):
        terminate()
        return original(*args)

    job |= {"save_strategy": "no", "do_eval": True}
    with mock.patch.object(contents, "save_weights", save_weights):
        assert status_of(job) == 143
    assert verify(job["output_dir"])["step"] == 6 and "train_loss" in results(job["output_dir"])
    assert_same_run(finetune(job), finetune(job, output_dir=tmp_path / "unbroken"))


def test_from_python_a_signal_after_the_last_step_saves_the_weights(tiny_llama, tmp_path):
    args = FinetuneArguments(output_dir=str(tmp_path), max_steps=1, report_to="none")
    rows = [{"input_ids": [1, 5, 6], "labels": [5, 6, 2]}]
    callbacks = [OnEvent(on_train_end=terminate)]
    with pytest.raises(SystemExit, match="143"):
        LlamaTrainer(model=load_model(tiny_llama), args=args, train_dataset=rows, callbacks=callbacks).train()
    assert verify(tmp_path)["step"] == 1


def endless_evaluation(job, number):
    """Runs the command until SIGTERM comes in its `number`th batch of evaluation, which would never end."""
    batches = []

    def evaluate_batch(*args, original=CausalLMTask.evaluate_batch, **kwargs):
        batches.append(1)
        if len(batches) == number:
            terminate()
            time.sleep(20)
            pytest.fail("The signal waited for the batch.")
        return original(*args, **kwargs)

    with mock.patch.object(CausalLMTask, "evaluate_batch", evaluate_batch):
        assert status_of(job) == 143


def test_sigterm_ends_an_evaluation_at_once_and_the_resumed_run_makes_it_up(job, tmp_path):
    job |= {"evaluation_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "load_best_model_at_end": True}
    run = job["output_dir"]
    endless_evaluation(job, 1)
    assert checkpoint_steps(run) == []
    endless_evaluation(job, 2)
    endless_evaluation(job, 1)
    assert checkpoint_steps(run) == [2] and curve(run, "eval_loss", "step")[1::2] == [0]
    endless_evaluation(job, 3)
    assert checkpoint_steps(run)[-1] == 6
    unbroken = finetune(job, output_dir=tmp_path / "unbroken")
    assert_same_run(finetune(job), unbroken)
    assert results(run)["best_step"] == results(unbroken)["best_step"]


@pytest.mark.parametrize("cut", [2, 4], ids=["the best", "the one that stops the run"])
def test_an_evaluation_that_is_made_up_counts_for_the_best_and_for_patience(job, cut):
    job |= {"evaluation_strategy": "steps", "eval_steps": 1, "eval_with_do_generation": True, "tgt_length": 1}
    job |= {"metric_for_best_model": "rouge1", "early_stopping_patience": 2, "save_total_limit": 1}
    scripted = iter([0.1, 0.5, 0.4, 0.3, 0.5])
    with mock.patch.object(TextScorer, "result", lambda scorer: {"rouge1": next(scripted)}):
        endless_evaluation(job, cut)
        run = finetune(job)
    assert curve(run, "loss", "step")[1::2] == [1, 2, 3, 4]
    assert results(run)["best_step"] == 2 and weight_gap(run, run / "checkpoint-2") == 0
