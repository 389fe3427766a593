"""Lockstep on real processes. Their times are held only to what must be true on a busy machine too."""

import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from paddle_trainers.bench.launch import lockstep
from paddle_trainers.bench.launch.lockstep import PacedJob, PlannedRun
from paddle_trainers.bench.launch.process import JobCommand
from paddle_trainers.bench.launch.rounds import Rounds
from paddle_trainers.bench.launch.watchdog import start_watchdog
from paddle_trainers.bench.records.folders import find_runs
from tests.bench.fakes import step_line
from tests.bench.launch.processes import STEPPER, survivors


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def play(commands, count=1, timeout=60, warmup_steps=None):
    """The last round's runs, and the notes."""
    with start_watchdog() as watchdog:
        rounds = Rounds(watchdog, timeout, lockstep=True, warmup_steps=warmup_steps)
        for number in range(count):
            planned = {
                name: PlannedRun(JobCommand(f"{STEPPER} {name} {rest}"), Path(f"{name}{number}"))
                for name, rest in commands.items()
            }
            runs = rounds.run(planned)
    return runs, rounds.notes


@pytest.mark.parametrize("way", ["", "launcher", "stock", "| cat"])
def test_jobs_take_steps_in_turns_and_no_pause_is_charged(way):
    """If pauses were charged, the two jobs' times would add up to twice the time that passed."""
    start = time.monotonic()
    runs, notes = play({"a": f"0.05 {way}", "b": f"0.05 {way}"})
    passed = time.monotonic() - start
    assert notes == []
    assert Path("steps.txt").read_text().count("ab") >= 8
    assert sum(run.columns["seconds"].sum() for run in runs.values()) < passed
    for name, run in runs.items():
        assert run.columns["seconds"].min() >= 0.05
        (stored,) = find_runs(Path(f"{name}0/job.log"))
        assert stored.columns["seconds"] == pytest.approx(run.columns["seconds"])


def test_the_next_round_starts_with_the_other_job():
    play({"a": "0.04", "b": "0.04"}, count=2)
    order = Path("steps.txt").read_text()
    assert (order[2:4], order[22:24]) == ("ab", "ba")


def test_jobs_start_one_by_one_if_a_step_before_their_first_pause_is_timed(monkeypatch):
    awaited = []
    await_start = lockstep._await_start
    monkeypatch.setattr(lockstep, "_await_start", lambda *jobs: awaited.append(await_start(*jobs)))
    _, notes = play({"a": "0.02", "b": "0.02"}, count=2, warmup_steps=0)
    assert len(awaited) == 4 or notes


def test_a_late_pause_and_the_pause_before_the_last_line_are_noted(monkeypatch):
    command = f"echo '{step_line(1)}'; until [ -e go ]; do :; done; echo '{step_line(2)}'"
    planned = PlannedRun(JobCommand(command), Path("run"))
    with start_watchdog() as watchdog, closing(PacedJob(planned, watchdog, 60)) as paced:
        monkeypatch.setattr(paced.job.tree, "is_computing", lambda: False)
        while paced.watch.step < 1:
            assert not paced.poll()
        time.sleep(0.05)
        paced._pause()
        Path("go").touch()
        time.sleep(0.02)
        paced.resume()
        while not paced.poll():
            time.sleep(0.002)
    _, last = paced.turns
    assert last.step == 2
    assert last.pause.seconds >= 0.02
    assert last.seconds >= last.pause.after >= 0.05


def test_a_sleep_is_not_hidden_in_a_pause():
    runs, notes = play({"a": "0.05", "b": "0.05 slow-reader"})
    assert notes == []
    assert sorted(runs["b"].columns["reader"])[2] >= 0.04
    assert sorted(runs["b"].columns["seconds"])[2] >= 0.09


@pytest.mark.parametrize(
    ("way", "reason"),
    [
        ("| tail -n 100", "buffers its step lines"),
        ("made-up", "not those for which it ran"),
        ("lock", "fails in lockstep and not alone"),
        ("lock waits", "did not reach its first step"),
        (">> both.log; tail -n 10 both.log", "print to the same file"),
    ],
)
def test_what_cannot_run_in_lockstep_runs_in_turns(way, reason, monkeypatch, capsys):
    monkeypatch.setattr(lockstep, "_LEAST_START_SECONDS", 1 if "waits" in way else 60)
    runs, (note,) = play({"a": f"0.02 {way}", "b": f"0.02 {way}"})
    assert reason in note and note in capsys.readouterr().out
    assert Path("steps.txt").read_text().endswith("a" * 10 + "b" * 10)
    assert [run.columns["step"].size for run in runs.values()] == [10, 10]
    assert survivors() == []


def test_a_job_that_does_not_fit_twice_is_not_started_twice(monkeypatch):
    monkeypatch.setattr(lockstep, "group_limit", lambda free_swap: 2**20)
    _, (note,) = play({"a": "0.02", "b": "0.02"})
    assert "MiB together, and 1 MiB are free" in note
    assert Path("steps.txt").read_text().lstrip("a") == "b" * 10


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_outlives_the_gate(ending):
    def as_in_a_terminal():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    sides = ["--base", f"{STEPPER} a 0.3 daemon", "--candidate", f"exec env -i {STEPPER} b 0.3"]
    command = [sys.executable, "-m", "paddle_trainers", "bench", "ab", *sides]
    with subprocess.Popen(command, preexec_fn=as_in_a_terminal) as gate:
        while not Path("steps.txt").exists() or "b" not in Path("steps.txt").read_text():
            assert gate.poll() is None
            time.sleep(0.02)
        assert len(survivors()) == 3
        gate.send_signal(ending)
    assert gate.returncode == (-ending if ending == signal.SIGKILL else 130)
    deadline = time.monotonic() + 30
    while survivors() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert survivors() == []
