"""Whole runs on a base model that is held in bfloat16, in NF4 or in int8."""

import shutil

import numpy as np
import pytest

from paddle_trainers import FinetuneArguments, LlamaTrainer, Quantization, UserError, load_model
from paddle_trainers.cli.main import main
from paddle_trainers.jobs import model as job_model
from paddle_trainers.models.frozen.layers import quantization_of
from tests import tiny
from tests.models.frozen.test_quantize import logits
from tests.models.frozen.test_store import in_bfloat16, wide_matrices
from tests.references import record_nf4
from tests.runs import curve, finetune, results, weight_gap

QLORA = {"lora": True, "weight_quantize_algo": "nf4", "weight_double_quant": True}


@pytest.mark.parametrize("method", [{"lora": True}, {"adapter": "seq_bn"}, {"do_train": False}], ids=str)
def test_bfloat16_files_stay_so_and_give_the_results_of_float32(method, job, tmp_path, monkeypatch):
    base = in_bfloat16(tiny.write_model(tmp_path / "base"))
    settings = {**job, **method, "model_name_or_path": base, "do_eval": True, "eval_with_do_generation": True}
    wide_counts = []

    def counting(*args, **kwargs):
        model = load_model(*args, **kwargs)
        wide_counts.append(len(wide_matrices(model)))
        return model

    monkeypatch.setattr(job_model, "load_model", counting)
    narrow = results(finetune(settings))
    monkeypatch.setattr(job_model, "is_base_frozen", lambda args: False)
    wide = results(finetune(settings, output_dir=tmp_path / "wide"))
    assert wide_counts[0] == 0 < wide_counts[1]
    assert narrow["eval_loss"] == pytest.approx(wide["eval_loss"], rel=1e-6)
    assert narrow["eval_rougel"] == wide["eval_rougel"]


@pytest.mark.parametrize("method", [QLORA, {"adapter": "seq_bn", "weight_quantize_algo": "weight_only_int8"}], ids=str)
def test_a_run_resumes_exactly_and_is_loaded_as_it_was_trained(method, job, tmp_path):
    settings = {**job, **method, "do_eval": True, "save_steps": 2}
    whole = finetune(settings)
    resumed = finetune(settings, output_dir=tmp_path / "resumed", resume_from_checkpoint=whole / "checkpoint-2")
    assert curve(resumed, "loss")[-4:] == curve(whole, "loss")[-4:]
    assert results(resumed)["eval_loss"] == results(whole)["eval_loss"]

    evaluated = finetune(job, model_name_or_path=whole, do_train=False, do_eval=True, output_dir=tmp_path / "again")
    assert results(evaluated)["eval_loss"] == pytest.approx(results(whole)["eval_loss"], rel=1e-6)
    assert quantization_of(load_model(whole)).algorithm == method["weight_quantize_algo"]


def test_a_run_does_not_resume_in_another_format(job, capsys):
    finetune(job, **QLORA, save_steps=2)
    finetune(job, status=2, lora=True, weight_quantize_algo="weight_only_int8", save_steps=2)
    assert "quantization was 'nf4 in blocks of 64, with 8-bit scales" in capsys.readouterr().err


def test_export_merges_into_the_unquantized_base_and_says_so(job, tmp_path, capsys):
    run = finetune(job, **QLORA)
    assert main(["export", str(run), "--to", str(tmp_path / "merged")]) == 0
    assert "merged into the unquantized base" in capsys.readouterr().err
    merged = logits(load_model(tmp_path / "merged"))
    np.testing.assert_allclose(merged, logits(load_model(run, quantization="none")), atol=2e-5)
    assert abs(merged - logits(load_model(run))).max() > 1e-3


def test_a_folder_of_bitsandbytes_trains_as_its_original_does_and_is_exported(job, tmp_path, capsys):
    base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    shutil.copytree(record_nf4.FOLDER / "double", base, dirs_exist_ok=True)
    run = finetune(job, model_name_or_path=base, lora=True)
    assert quantization_of(load_model(run)) == Quantization("nf4", double_quant=True)
    assert weight_gap(run, finetune(job, **QLORA, output_dir=tmp_path / "original")) < 1e-4
    assert main(["export", str(run), "--to", str(tmp_path / "merged")]) == 0
    assert "holds only NF4 weights" in capsys.readouterr().err
    np.testing.assert_allclose(logits(load_model(tmp_path / "merged")), logits(load_model(run)), atol=2e-5)


def test_a_quantized_model_does_not_train_without_lora(tiny_llama, tmp_path):
    args = FinetuneArguments(output_dir=str(tmp_path), report_to="none")
    trainer = LlamaTrainer(model=load_model(tiny_llama, quantization="nf4"), args=args, train_dataset=[])
    with pytest.raises(UserError, match="trains only with LoRA or an adapter"):
        trainer.train()
