"""`bf16=true` on a CPU, in whole runs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_trainers.kernels.cpu import bf16
from tests import tiny, tiny_seq2seq, tiny_tasks
from tests.checkpoint.record_format_1 import JOB
from tests.faults import stop_at
from tests.kernels.conftest import forget_kernels
from tests.runs import curve, finetune, weight_gap

pytestmark = pytest.mark.usefixtures("processor")


@pytest.fixture(params=["all weights", "lora", "seq2seq", "classification", "adapter"])
def any_job(request, job, tmp_path):
    if request.param == "all weights":
        return {**job, "do_eval": True, "eval_with_do_generation": True, "fp16_opt_level": "O2"}
    if request.param == "lora":
        return {**job, "lora": True, "lora_dropout": 0.1, "recompute": True}
    if request.param == "seq2seq":
        return {**job, "task": "seq2seq", "model_name_or_path": tiny_seq2seq.write_model(tmp_path / "t5", "t5")}
    del job["tgt_length"]
    job["task"] = "classification"
    job["model_name_or_path"] = tiny_tasks.write_encoder(tmp_path / "bert")
    job["dataset_name_or_path"] = tiny_tasks.write_data(tmp_path / "data", "single_label")
    return {**job, "adapter": "seq_bn"} if request.param == "adapter" else job


def saved_weights(run):
    files = sorted(path for path in run.rglob("*.safetensors") if "checkpoint-" not in str(path))
    return [weight for path in files for _, weight in sorted(load_file(path).items())]


def test_a_run_follows_float32_and_resumes_exactly(any_job, tmp_path):
    exact = finetune(any_job, output_dir=tmp_path / "exact")
    unbroken = finetune(any_job, bf16=True, output_dir=tmp_path / "unbroken")
    assert curve(unbroken, "loss") == pytest.approx(curve(exact, "loss"), rel=0.01)
    assert curve(unbroken, "grad_norm") != curve(exact, "grad_norm")
    saved = saved_weights(unbroken)
    assert {str(weight.dtype) for weight in saved} == {"float32"}
    stop_at(2, any_job, bf16=True)
    resumed = finetune(any_job, bf16=True)
    assert curve(resumed, "loss", "grad_norm") == curve(unbroken, "loss", "grad_norm")
    np.testing.assert_equal(saved_weights(resumed), saved)


def test_only_a_processor_without_the_instructions_gets_a_notice(job, capsys):
    forget_kernels()
    finetune(job, bf16=True, do_eval=True)
    notices = capsys.readouterr().err.splitlines()
    assert len(notices) == (0 if bf16.has_instructions() else 1)
    assert all("no bf16 instructions" in notice for notice in notices)


def test_the_stock_path_stays_in_float32_and_says_so(job, tmp_path, capsys):
    exact = finetune(job, fast_path=False, output_dir=tmp_path / "exact")
    assert weight_gap(exact, finetune(job, fast_path=False, bf16=True)) == 0
    assert "bf16 needs the fast path" in capsys.readouterr().err


def test_a_checkpoint_from_when_bf16_was_turned_off_resumes(tmp_path, monkeypatch, capsys):
    """Release 0.1.0 wrote the same checkpoint on a CPU whether or not its config said bf16."""
    monkeypatch.chdir(shutil.copytree(Path(tiny.__file__).parent / "checkpoint/format_1", tmp_path / "copy"))
    recorded = curve(Path("full"), "loss")
    resumed = finetune(JOB, output_dir="full", bf16=True)
    assert "Resuming from full/checkpoint-2" in capsys.readouterr().out
    assert curve(resumed, "loss") == pytest.approx(recorded, rel=0.01)
