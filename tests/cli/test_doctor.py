import re
import subprocess
import sys

import pytest

from paddle_trainers.cli.main import main
from paddle_trainers.kernels.dispatch import kernels_for
from tests import runs, tiny, tiny_seq2seq, tiny_tasks

MODELS = {
    "llama": tiny.write_model,
    "t5": lambda folder: tiny_seq2seq.write_model(folder, "t5"),
    "bart": lambda folder: tiny_seq2seq.write_model(folder, "bart"),
    "bert": tiny_tasks.write_encoder,
}


@pytest.fixture
def shown_path(capsys, monkeypatch):
    monkeypatch.setattr("paddle_trainers.kernels.rate.matmul_rate", lambda dtype: 1e9)  # which takes seconds

    def run(*arguments):
        assert main(["doctor", *map(str, arguments)]) == 0
        (line,) = re.findall(r"^path +(.*)", capsys.readouterr().out, re.MULTILINE)
        return line

    return run


@pytest.mark.parametrize("model_type", MODELS)
def test_a_model_that_trains_on_the_fast_path_is_said_to(model_type, tmp_path, shown_path):
    assert shown_path(MODELS[model_type](tmp_path)) == "fast"


def test_the_stock_path_comes_with_its_reason(tmp_path, shown_path):
    line = shown_path(tiny.write_model(tmp_path, alibi=True))
    assert line == "stock, since the model's config sets alibi"


def test_without_a_model_the_fast_families_are_listed(shown_path):
    fast = shown_path().partition(";")[0].removeprefix("fast for ").split(", ")
    assert set(fast) >= MODELS.keys()
    assert "qwen3" in fast


def verdicts(output):
    return dict(re.findall(r"^\| (float32|bf16) .*\| (.*?) *\|$", output, re.MULTILINE))


def test_the_check_passes_under_the_launcher(tmp_path):
    command = [*runs.launcher(2, tmp_path), sys.executable, "-m", "paddle_trainers", "doctor", "--check"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=runs.ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert verdicts(done.stdout) == {"float32": "ok", "bf16": "ok"}


def test_the_check_finds_a_wrong_operation_in_one_precision(monkeypatch, capsys):
    kernels_for("bfloat16")
    monkeypatch.setattr(kernels_for("float32"), "rotary", lambda qkv, *_: qkv)
    assert main(["doctor", "--check"]) == 1
    found = verdicts(capsys.readouterr().out)
    assert re.fullmatch("FAILED: .*gradient, generation", found["float32"])
    assert found["bf16"] == "ok"
