"""What earlier releases wrote stays readable, and PaddleNLP and we read each other's results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from paddle_trainers import load_model
from paddle_trainers.checkpoint.manifest import verify
from paddle_trainers.framework import paddle
from tests import tiny
from tests.checkpoint.record_format_1 import JOB
from tests.references.export_cases import logits
from tests.runs import curve, finetune, results


def test_version_1_resumes_and_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "copy"))
    expected, recorded = json.loads(Path("eval_loss.json").read_text()), curve(Path("full"), "loss", "learning_rate")
    resumed = finetune(JOB, output_dir="full")
    printed = capsys.readouterr()
    assert "Resuming from full/checkpoint-2" in printed.out and "step 2 /" not in printed.out and not printed.err
    assert curve(resumed, "loss", "learning_rate") == pytest.approx(recorded, rel=1e-4)
    assert results(resumed)["eval_loss"] == pytest.approx(expected["full"], rel=1e-4)
    assert verify(Path("lora"))["kind"] == "result"
    for source in ("model_name_or_path", "lora_path"):
        evaluated = finetune(JOB, output_dir=source, do_train=False, **{source: "lora"})
        assert results(evaluated)["eval_loss"] == pytest.approx(expected["lora"], rel=1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_paddlenlp_loads_a_full_result(job, tmp_path, tied):
    from paddlenlp.transformers import AutoModelForCausalLM

    base = tiny.write_model(tmp_path / "base", tie_word_embeddings=tied)
    run = finetune(job, model_name_or_path=base)
    theirs = logits(AutoModelForCausalLM.from_pretrained(str(run)))
    np.testing.assert_allclose(theirs, logits(load_model(run)), atol=1e-5)
    assert abs(theirs - logits(load_model(base))).max() > 0.1


@pytest.mark.parametrize("rslora", [False, True])
def test_lora_results_go_to_paddlenlp_and_back(job, tiny_llama, tmp_path, rslora):
    from paddlenlp.peft import LoRAModel

    run = finetune(job, lora=True, rslora=rslora, do_eval=True)
    theirs = LoRAModel.from_pretrained(load_model(tiny_llama), str(run))
    ours = logits(load_model(run))
    np.testing.assert_allclose(logits(theirs), ours, atol=1e-4)
    assert abs(ours - logits(load_model(tiny_llama))).max() > 0.1
    theirs.save_pretrained(str(tmp_path / "theirs"))
    assert paddle.load(str(tmp_path / "theirs" / "lora_model_state.pdparams"))
    back = finetune(job, output_dir=tmp_path / "back", lora_path=tmp_path / "theirs", do_train=False, do_eval=True)
    assert results(back)["eval_loss"] == results(run)["eval_loss"]
