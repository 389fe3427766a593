"""`bench run` and `bench count` on the built-in Llama, in real processes."""

import json
import shlex
import sys

import pytest

from paddle_trainers.bench.launch import sweep
from paddle_trainers.bench.launch.builtin import write_builtin_job
from paddle_trainers.cli.main import main
from tests import planted
from tests.bench.fakes import log_text


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_a_sweep_over_ranks_gives_one_table_and_no_secret(tmp_path, capsys, monkeypatch):
    planted.plant_variables(monkeypatch)
    flags = ["--runs", "1", "--sweep", "ranks=1,2", "--max_steps", "7", "--per_device_train_batch_size=2"]
    flags += ["--wandb_api_key", planted.WANDB_KEY, "--wandb_http_proxy", planted.proxy()]
    assert main(["bench", "run", *flags, "--precision", "fp32", "--skip-steps", "1", "--output", "out"]) == 0
    printed = capsys.readouterr()
    assert printed.err == ""
    assert "Not in lockstep" not in printed.out
    records = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("out/*/run-01/benchmark.json"))]
    assert [(record["ranks"], record["steps"]["rows"]) for record in records] == [(1, [2] * 7), (2, [4] * 7)]
    assert [record["warmup_steps"] for record in records] == [1, 1]
    table = (tmp_path / "out/summary.md").read_text()
    assert "| ranks=1 | 1 |" in table
    assert "| ranks=2 | 1 |" in table
    assert json.loads((tmp_path / "out/tipc-2.json").read_text())["device_num"] == "N1C2"
    assert len(list(tmp_path.glob("out/*/run-01/ranks/workerlog.*"))) == 2
    assert planted.files_with_secrets(tmp_path) == []


def test_a_failed_variant_is_named_and_the_others_are_kept(tmp_path, capsys):
    flags = ["--runs", "1", "--max_steps", "7", "--sweep", "per_device_train_batch_size=many,1"]
    assert main(["bench", "run", *flags, "--output", "out"]) == 2
    assert "per_device_train_batch_size=many: The job failed" in capsys.readouterr().err
    assert main(["bench", "report", "out"]) == 0
    assert "size=1 | 1 |" in (tmp_path / "out/summary.md").read_text()


def test_a_variant_with_too_few_steps_does_not_end_the_sweep(tmp_path, capsys, monkeypatch):
    def print_steps(config, settings, folder):
        assert settings["logging_steps"] == "1"
        return ["echo", log_text(steps=int(settings["max_steps"]))]

    monkeypatch.setattr(sweep, "finetune_command", print_steps)
    assert main(["bench", "run", "--runs", "2", "--sweep", "max_steps=4,9", "--output", "out"]) == 2
    assert "too few steps" in capsys.readouterr().err
    assert "steps=9 | 2 |" in (tmp_path / "out/summary.md").read_text()


def test_counts_repeat_on_other_threads_and_catch_the_stock_path(tmp_path, capsys):
    def count(baseline, *flags):
        return main(["bench", "count", "--baseline", baseline, "--max_steps", "2", *flags])

    assert count("one.json", "--threads", "1", "--accept") == count("three.json", "--threads", "3", "--accept") == 0
    assert (tmp_path / "one.json").read_text() == (tmp_path / "three.json").read_text()
    config = write_builtin_job(tmp_path / "job")
    stock = shlex.join([sys.executable, "-m", "paddle_trainers", "finetune", str(config), "--max_steps=2"])
    assert main(["bench", "count", "--baseline", "one.json", "--command", f"{stock} --fast_path false"]) == 1
    assert not (tmp_path / "job/output").exists()
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("  job: the built-in job") for line in lines)
    headline = next(line for line in lines if line.startswith("Regression"))
    assert all(name in headline for name in ("operator calls", "matmul flops", "bytes allocated", "padded tokens"))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["run", "--sweep", "ranks"], "--sweep ranks=1,2"),
        (["run", "--sweep", "ranks=0"], "whole number"),
        (["run", "--sweep", "seed=1,2", "--seed", "3"], "both set and swept"),
        (["run", "--precision", "int8"], "fp32, bf16, fp16"),
        (["run", "--output_dir", "x"], "--output chooses"),
        (["run", "--runs", "0"], "whole number from 1"),
        (["run", "missing.json"], "missing.json"),
        (["count", "--baseline", "missing.json"], "--accept"),
        (["count", "--baseline", "new.json", "--accept", "--command", "true", "--seed", "1"], "the whole job"),
        (["ab", "--base", "true"], "Give both"),
        (["ab", "--base", "true", "--candidate", "true", "--base-ref", ""], "--base-ref is empty"),
        (["ab", "--base-ref", "HEAD", "--candidate", ""], "--candidate is empty"),
        (["count", "--baseline", "new.json", "--accept", "--command", " "], "--command is empty"),
        (["compare", "a", "b"], "Cannot read a"),
        (["report", "."], "no finished run"),
        ([], "COMMAND"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, capsys, arguments, says):
    assert main(["bench", *arguments]) == 2
    assert says in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
