"""A home folder that cannot be written. Here it lies under a file, which stops root too."""

import os
import subprocess
import sys

import pytest

from paddle_trainers.kernels.build import build_library
from tests.runs import ROOT, curve, flags


@pytest.fixture
def homeless(tmp_path):
    """Runs the command with no variable that names another place, but for those given."""
    (tmp_path / "file").touch()
    elsewhere = ("XDG_", "HF_", "PPNLP_", "PADDLE_TRAINERS_CACHE", "MPLCONFIGDIR")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(elsewhere)}
    environment |= {"HOME": str(tmp_path / "file/home"), "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}

    def run(*words, **variables):
        command = [sys.executable, "-m", "paddle_trainers", *words]
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True)

    return run


def test_a_run_needs_only_the_cache(homeless, job, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/kernels").symlink_to(build_library().parent)  # spares a compilation
    settings = {**job, "report_to": "visualdl", "do_eval": True, "eval_with_do_generation": True}
    done = homeless("finetune", *flags(settings), PADDLE_TRAINERS_CACHE=str(tmp_path / "cache"))
    assert (done.returncode, done.stderr) == (0, "")
    assert len(curve(job["output_dir"], "loss")) == 6


def test_without_a_cache_there_is_one_message(homeless, job, tmp_path):
    done = homeless("finetune", *flags(job))
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert message.startswith(f"error: Cannot write {tmp_path}/file/home") and "Set PADDLE_TRAINERS_CACHE" in message
