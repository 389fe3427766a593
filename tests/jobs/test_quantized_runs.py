"""Whole runs on a base model that is held in bfloat16, in NF4 or in int8."""

import shutil
from contextlib import nullcontext

import numpy as np
import pytest

from paddle_trainers import FinetuneArguments, LlamaTrainer, Quantization, UserError, add_head, add_lora, load_model
from paddle_trainers.checkpoint.export import formats
from paddle_trainers.cli.main import main
from paddle_trainers.framework import paddle
from paddle_trainers.jobs import generate
from paddle_trainers.jobs import model as job_model
from paddle_trainers.models.frozen.layers import quantization_of
from tests import tiny
from tests.models.frozen.test_quantize import logits
from tests.models.frozen.test_store import in_bfloat16, wide_matrices
from tests.references import record_nf4
from tests.runs import curve, finetune, results, weight_gap

QLORA = {"lora": True, "weight_quantize_algo": "nf4", "weight_double_quant": True}


@pytest.mark.parametrize(
    "method",
    [{"lora": True}, {"lora": True, "modules_to_save": "down_proj"}, {"adapter": "seq_bn"}, {"do_train": False}],
    ids=str,
)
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


def test_an_unquantized_base_stays_in_bfloat16_and_is_merged_in_float32(job, tmp_path):
    run = finetune(job, **QLORA, model_name_or_path=in_bfloat16(tiny.write_model(tmp_path / "base")))
    model = load_model(run, quantization="none")
    assert all("lora_" in name for name in wide_matrices(model))
    assert main(["export", str(run), "--to", str(tmp_path / "merged")]) == 0
    np.testing.assert_allclose(logits(load_model(tmp_path / "merged")), logits(model), atol=2e-5)


@pytest.mark.parametrize(
    ("held", "keys", "message"),
    [
        (None, {"weight_quantize_algo": "nf4"}, r"load_model\(name, quantization="),
        ("nf4", {"weight_quantize_algo": "none"}, "asks for no quantization"),
        ("nf4", {"weight_quantize_algo": "weight_only_int8"}, "the model has nf4"),
        ("nf4", {"weight_quantize_algo": "nf4", "qlora_weight_blocksize": 32}, "asks for nf4 in blocks of 32"),
        ("nf4", {"weight_quantize_algo": "nf4", "weight_double_quant": True}, "with 8-bit scales"),
        (None, {"dry_run": True}, "finetune --dry_run"),
        (None, {"weight_quantize_algo": "none"}, None),
        (Quantization("nf4", 32, True), {"weight_quantize_algo": "nf4", "weight_blocksize": 32}, None),
    ],
)
def test_a_trainer_refuses_keys_that_are_not_true_of_its_model(held, keys, message, tiny_llama, tmp_path):
    args = FinetuneArguments(output_dir=str(tmp_path), report_to="none", **keys)
    model = add_lora(load_model(tiny_llama, quantization=held))
    with pytest.raises(UserError, match=message) if message else nullcontext():
        LlamaTrainer(model=model, args=args)


@pytest.mark.parametrize("quantization", [True, False, 4, {"algorithm": "nf4"}], ids=str)
def test_a_quantization_of_another_type_is_refused(quantization, tiny_llama):
    with pytest.raises(UserError, match="or a Quantization, not"):
        load_model(tiny_llama, quantization=quantization)


@pytest.mark.parametrize(
    ("name", "value"),
    [("block_size", 64.0), ("block_size", None), ("double_quant", "false"), ("double_quant_block_size", 32)],
)
def test_so_is_a_field_that_cannot_be_used(name, value):
    with pytest.raises(UserError, match=f"^{name} "):
        Quantization("nf4", **{name: value})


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


@pytest.mark.parametrize(
    "changes", [{}, {"tie_word_embeddings": False}, {"model_type": "granite", "logits_scaling": 2.0}], ids=str
)
def test_a_yes_no_head_reads_a_bfloat16_table(changes, tmp_path):
    base = in_bfloat16(tiny.write_model(tmp_path / "base", **changes))
    ids = paddle.to_tensor([[5, 6, 7]])
    last = load_model(base)(ids)[0].numpy()[0, -1]
    model = add_head(load_model(base, frozen=True), "yes_no", tokens=[7, 9])
    assert model(ids).item() == pytest.approx(last[7] - last[9], abs=1e-5)


@pytest.mark.parametrize("name", ["down_proj", "layers.0"])
def test_a_quantized_layer_is_not_trained_whole(name, tiny_llama):
    with pytest.raises(UserError, match=f"modules_to_save has '{name}', whose weights are quantized"):
        add_lora(load_model(tiny_llama, quantization="nf4"), modules_to_save=[name])


@pytest.mark.parametrize("off", ["none", False])
def test_a_run_is_evaluated_on_its_unquantized_base(off, job, tmp_path):
    run = finetune(job, **QLORA, do_eval=True)
    assert main(["export", str(run), "--to", str(tmp_path / "merged")]) == 0
    job |= {"do_train": False, "do_eval": True}
    merged = finetune(job, model_name_or_path=tmp_path / "merged", output_dir=tmp_path / "a")
    unquantized = finetune(job, model_name_or_path=run, weight_quantize_algo=off, output_dir=tmp_path / "b")
    assert results(unquantized)["eval_loss"] == pytest.approx(results(merged)["eval_loss"], rel=1e-6)
    assert results(unquantized)["eval_loss"] != pytest.approx(results(run)["eval_loss"], rel=1e-5)


def test_an_adapter_is_exported_without_expanding_its_base(job, tmp_path, monkeypatch, capsys):
    base = in_bfloat16(tiny.write_model(tmp_path / "base"))
    run = finetune(job, **QLORA, model_name_or_path=base, use_dora=True, trainable_token_indices=5)
    written = []
    write_peft = formats.write_peft
    monkeypatch.setattr(formats, "write_peft", lambda model, to: written.append(model) or write_peft(model, to))
    assert main(["export", str(run), "--adapter", "--to", str(tmp_path / "peft")]) == 0
    assert "quantized base (nf4 in blocks of 64, with 8-bit scales" in capsys.readouterr().err
    assert quantization_of(written[0]) == Quantization("nf4", double_quant=True)
    exported = load_model(tmp_path / "peft", quantization=quantization_of(written[0]))
    np.testing.assert_array_equal(logits(exported), logits(load_model(run)))


def test_a_frozen_model_in_bfloat16_is_its_file_rounded(tiny_llama):
    rounded = load_model(tiny_llama, frozen=True, dtype="bfloat16")
    expected = load_model(tiny_llama)
    for weight in expected.parameters():
        if weight.ndim == 2:
            weight.set_value(weight.astype("bfloat16").astype("float32"))
    assert {weight.dtype for weight in rounded.parameters() if weight.ndim == 2} == {paddle.bfloat16}
    np.testing.assert_allclose(logits(rounded), logits(expected), atol=1e-5)
    assert abs(logits(rounded) - logits(load_model(tiny_llama))).max() > 1e-4


def test_generate_takes_the_formats_and_bf16(tiny_llama, monkeypatch):
    generators = []
    generator_class = generate.Generator
    monkeypatch.setattr(
        generate, "Generator", lambda *args: generators.append(generator_class(*args)) or generators[-1]
    )
    command = ["generate", str(tiny_llama), "--prompt", "a", "--tgt_length", "3", "--dtype", "bfloat16"]
    assert main([*command, "--weight_quantize_algo", "nf4", "--weight_blocksize", "32"]) == 0
    assert quantization_of(generators[0].model) == Quantization("nf4", 32)
    assert generators[0].dtype == "bfloat16"
    assert generators[0].model.get_input_embeddings().weight.dtype == paddle.bfloat16
    assert main([*command, "--weight_quantize_algo", "nf4", "--qlora_weight_blocksize", "128"]) == 0
    assert quantization_of(generators[1].model) == Quantization("nf4", 128)
    assert main([*command, "--fast_path", "false"]) == 2
