import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from paddle_trainers.checkpoint import contents, folder
from paddle_trainers.checkpoint.manifest import checkpoint_steps, verify
from tests.faults import Crash, assert_same_run, crash_at, during_step
from tests.runs import curve, finetune

HOLD_LOCK = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"


def hidden(run):
    return [path.name for path in run.glob(".*") if path.name != ".lock"]


def test_at_every_moment_of_a_save_there_are_only_whole_checkpoints_and_at_least_one(job, monkeypatch):
    """Looks at the folder before each call that changes a name or reaches the disk."""
    run, seen, synced = job["output_dir"], [], set()

    def watched(name, original):
        def call(*arguments, **named):
            steps = checkpoint_steps(run)
            for step in steps:
                checkpoint = run / f"checkpoint-{step}"
                assert verify(checkpoint)["step"] == step
                assert {path.stat().st_ino for path in (checkpoint, *checkpoint.iterdir())} <= synced
            if (run / "manifest.json").exists():
                verify(run)
            if seen[-1:] != [steps]:
                seen.append(steps)
            if name == "fsync":
                synced.add(os.fstat(arguments[0]).st_ino)
            return original(*arguments, **named)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(name, getattr(os, name)))
        finetune(job, save_steps=2, save_total_limit=1)
    assert seen == [[], [2], [2, 4], [4], [4, 6], [6]]
    assert not hidden(run)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_damaged_checkpoints_are_named_and_passed_over(job, tmp_path, capsys):
    job["save_steps"] = 1
    unbroken, run = finetune(job, output_dir=tmp_path / "unbroken"), job["output_dir"]
    crash_at(6, job)
    flip_a_byte(run / "checkpoint-5" / "optimizer-0.safetensors")
    (run / "checkpoint-4" / "model.safetensors").unlink()
    (run / "checkpoint-3" / "manifest.json").write_text('{"format_v')
    (run / ".checkpoint-6.0123abcd.partial").mkdir()
    finetune(job, status=2, resume_from_checkpoint=run / "checkpoint-5")
    assert "checkpoint-5 is damaged" in capsys.readouterr().err
    finetune(job)
    errors = capsys.readouterr().err
    assert "checkpoint-5 is damaged: optimizer-0.safetensors does not match its checksum. Using checkpoint-2" in errors
    assert "checkpoint-4 is damaged: model.safetensors is missing" in errors and "checkpoint-3 is damaged" in errors
    assert_same_run(unbroken, run)
    assert [verify(run / f"checkpoint-{step}")["step"] for step in (3, 4, 5)] == [3, 4, 5] and not hidden(run)


def test_a_folder_with_nothing_to_resume_is_not_trained_over(job, capsys):
    crash_at(3, job, save_steps=2)
    checkpoint = job["output_dir"] / "checkpoint-2"

    def refusal():
        finetune(job, status=2)
        return capsys.readouterr().err

    flip_a_byte(checkpoint / "model.safetensors")
    assert "No checkpoint there is whole" in refusal()
    (checkpoint / "manifest.json").write_text(json.dumps({"format_version": 2}))
    assert "Upgrade paddle-trainers" in refusal()
    (checkpoint / "manifest.json").rename(checkpoint / "training_args.bin")
    assert "PaddleNLP's own pickled state" in refusal()
    assert checkpoint_steps(finetune(job, overwrite_output_dir=True)) == []


@contextmanager
def room_for_small_files_only():
    """Yields a function after whose call the system refuses to let a file grow beyond 100 kB."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_gives_one_error_and_keeps_what_was_there(job, tmp_path, capsys):
    job |= {"save_steps": 2, "save_total_limit": 1}
    with room_for_small_files_only() as fill_disk, during_step(4, fill_disk):
        run = finetune(job, status=2)
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith(f"error: Cannot write {run / 'checkpoint-4'}: ") and "Free some space" in message
    assert checkpoint_steps(run) == [2] and not hidden(run)
    assert_same_run(finetune(job, output_dir=tmp_path / "unbroken"), finetune(job))
    result = verify(run)
    with room_for_small_files_only() as fill_disk:
        fill_disk()
        finetune(job, status=2, max_steps=7, save_steps=100)
    assert verify(run) == result and curve(run, "loss", "step")[-1] == 6


def test_two_runs_cannot_share_a_folder_and_a_killed_one_leaves_no_lock(job, capsys):
    run = job["output_dir"]
    run.mkdir()
    command = [sys.executable, "-c", HOLD_LOCK, str(run / ".lock")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        finetune(job, status=2)
        other.kill()
    assert f"Another run is using {run}" in capsys.readouterr().err
    attempts = []
    command[2] = HOLD_LOCK.replace("acquire()", "acquire(timeout=0)")
    with during_step(2, lambda: attempts.append(subprocess.run(command, input=b"\n", capture_output=True))):
        finetune(job)
    assert b"could not be acquired" in attempts[0].stderr


def test_weights_that_are_not_finite_do_not_replace_a_checkpoint(job, capsys):
    def spoil(model, target, step, original=contents.save_weights):
        if step == 4:
            model.llama.norm.weight.set_value(np.full(48, np.inf, "float32"))
        return original(model, target, step)

    with mock.patch.object(contents, "save_weights", spoil):
        run = finetune(job, status=2, save_steps=2, save_total_limit=1)
    assert "llama.norm.weight is not finite" in capsys.readouterr().err and checkpoint_steps(run) == [2]


def test_a_result_that_is_cut_short_has_no_manifest(tmp_path, monkeypatch):
    def publish(text):
        def write(mine):
            for name in "ab":
                (mine / name).write_text(text)

        folder.publish_result(tmp_path, write, {"step": 1})

    def replace(path, target, original=Path.replace):
        if target.parent == tmp_path and any(tmp_path.glob("[ab]")):
            raise Crash
        return original(path, target)

    publish("old")
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(Crash):
        publish("new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize(("new", "is_replaced"), [("model.safetensors", True), ("peft_model.safetensors", False)])
def test_new_weights_replace_those_that_paddlenlp_saved_and_an_adapter_does_not(tmp_path, new, is_replaced):
    old = {"training_args.bin", "model.safetensors.index.json", "model-00001-of-00001.safetensors"}
    for name in [*old, "notes.txt"]:
        (tmp_path / name).touch()
    folder.publish_result(tmp_path, lambda mine: (mine / new).touch(), {"step": 1})
    left = {path.name for path in tmp_path.iterdir()} - {new, "manifest.json", "notes.txt"}
    assert left == (set() if is_replaced else old)
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(
    ("limit", "best", "kept"),
    [(None, 1, [1, 2, 3, 4]), (1, None, [4]), (1, 2, [2, 4]), (3, 1, [1, 3, 4]), (2, 4, [3, 4])],
)
def test_rotation_keeps_the_newest_and_the_best(tmp_path, limit, best, kept):
    for step in (1, 2, 3, 4):
        (tmp_path / f"checkpoint-{step}").mkdir()
    folder.rotate(tmp_path, limit, 4, best)
    assert checkpoint_steps(tmp_path) == kept
