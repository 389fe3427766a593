import json
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_trainers import UserError, load_model
from paddle_trainers.framework import paddle
from tests import tiny, tiny_seq2seq, tiny_tasks
from tests.checkpoint.support import seq2seq_logits, task_outputs
from tests.references import task_cases
from tests.references.model_cases import REAL_MODEL, REAL_NEW_TOKENS, REAL_ROWS, TINY, TINY_IDS
from tests.runs import ROOT, curve, finetune, json_lines, results

RECORDED = json.loads((Path(__file__).parent.parent / "references/models.json").read_text())


def logits(model):
    return model(paddle.to_tensor([TINY_IDS]))[0][0, -1].numpy()


@pytest.mark.parametrize("case", TINY)
def test_logits_equal_those_of_transformers(case, tmp_path):
    model = load_model(tiny.write_model(tmp_path, **TINY[case]))
    assert logits(model)[:12] == pytest.approx(RECORDED["tiny"][case], abs=1e-4)


@pytest.mark.hub
def test_smollm2_has_the_loss_and_text_of_transformers_on_both_paths(tmp_path):
    settings = {
        "model_name_or_path": REAL_MODEL,
        "dataset_name_or_path": ROOT / "llm/data/e2e",
        "prompt_template": "{src}\n",
    }
    settings |= {"eval_with_do_generation": True, "max_eval_samples": REAL_ROWS, "tgt_length": REAL_NEW_TOKENS}
    settings |= {
        "do_eval": True,
        "do_train": True,
        "max_steps": 1,
        "learning_rate": 0,
        "per_device_train_batch_size": 2,
    }
    runs = [
        finetune(settings, output_dir=tmp_path / str(fast), fast_path=fast, report_to="none") for fast in (True, False)
    ]
    for run in runs:
        assert results(run)["eval_loss"] == pytest.approx(RECORDED["real"]["loss"], abs=1e-3)
        assert [row["output"] for row in json_lines(run / "generated_output.json")] == RECORDED["real"]["texts"]
    assert results(runs[0])["eval_loss"] == pytest.approx(results(runs[1])["eval_loss"], abs=1e-4)
    assert curve(runs[0], "loss", "grad_norm") == pytest.approx(curve(runs[1], "loss", "grad_norm"), rel=1e-3)


@pytest.mark.parametrize("saving", [{}, {"safe_serialization": True}, {"max_shard_size": "60KB"}])
@pytest.mark.parametrize("fused", [False, True])
def test_folders_saved_by_paddlenlp(tmp_path, saving, fused):
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        **{**tiny.CONFIG, "initializer_range": 0.2}, fuse_attention_qkv=fused, fuse_attention_ffn=fused
    )
    stock = LlamaForCausalLM(config)
    stock.save_pretrained(str(tmp_path), **saving)
    assert logits(load_model(tmp_path)) == pytest.approx(logits(stock), abs=1e-5)


def test_sharded_bfloat16_weights(tiny_llama, tmp_path):
    folder = tiny.write_model(tmp_path)
    (folder / "model.safetensors").unlink()
    weights = {name: array.astype(ml_dtypes.bfloat16) for name, array in tiny.random_weights(tiny.CONFIG).items()}
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, str(folder / shard))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    expected = weights["model.layers.1.mlp.up_proj.weight"].astype("float32").T
    assert np.array_equal(load_model(folder).llama.layers[1].mlp.up_proj.weight.numpy(), expected)
    assert load_model(folder, dtype="bfloat16").lm_head.weight.dtype == paddle.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": {"rope_type": "proportional"}}, "RoPE scaling of type 'proportional'"),
        ({"rope_scaling": {"rope_type": "longrope", "short_factor": [1]}}, "short_factor must list 6 numbers"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 16}, r"has shape \[48, 24\], but the model needs \[48, 32\]"),
        ({"hidden_act": "relu2"}, "hidden_act='relu2'"),
        ({"attention_bias": True}, "lacks 8 of the model's weights, such as llama.layers.0.self_attn.q_proj.bias"),
        ({"layer_types": ["linear_attention"] * 2}, "layers of type 'linear_attention'"),
        ({"attention_bias": True, "alibi": True}, "alibi"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized weights"),
        ({"model_type": "gemma"}, "Hugging Face weights of a 'gemma' model"),
        ({"hidden_size": "48"}, "hidden_size must be a positive integer"),
        ({"num_hidden_layers": 3}, "lacks 9 of the model's weights, such as llama.layers.2"),
        ({"num_hidden_layers": 1}, "holds llama.layers.1.* has no place"),
        ({"tie_word_embeddings": False}, "lacks 1 of the model's weights, such as lm_head.weight"),
        ({"intermediate_size": 64}, r"has shape \[70, 48\], but the model needs \[64, 48\]"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(tmp_path, change, message):
    (tiny.write_model(tmp_path) / "config.json").write_text(json.dumps({**tiny.CONFIG, **change}))
    with pytest.raises(UserError, match=message):
        load_model(tmp_path)


def test_broken_folders_are_explained(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        load_model(tmp_path / "absent")
    with pytest.raises(UserError, match="has no config.json"):
        load_model(tmp_path)
    weights = tiny.write_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="Cannot read the weights"):
        load_model(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="are pickles and are not read"):
        load_model(tmp_path)
    assert np.isfinite(logits(load_model(tmp_path, pretrained=False))).all()


def test_a_weight_file_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tiny.write_model(tmp_path) / "model.safetensors").unlink()
    (tmp_path / "model_state.pdparams").write_bytes(pickle.dumps({"weight": MakesFolder()}))
    with pytest.raises(UserError, match="only arrays are read"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write", "digest"),
    [
        (tiny.write_model, "fcbf09f766a9c033"),
        (lambda to: tiny.write_model(to, **TINY["untied"]), "26e0e1309d470f95"),
        (lambda to: tiny.write_model(to, **TINY["qwen2"]), "d11531766005105b"),
        (lambda to: tiny_seq2seq.write_model(to, "t5"), "7e84b50e702c5864"),
        (lambda to: tiny_seq2seq.write_model(to, "flan"), "58dda1120d28028d"),
        (lambda to: tiny_seq2seq.write_model(to, "bart"), "5a75ee57a79b866c"),
        (task_cases.MODELS["bert"], "c1d6df73aa974e1d"),
        (task_cases.MODELS["bert_span"], "664064d5e0f41a4b"),
        (task_cases.MODELS["bert_mean"], "5fc0f8cdd897b619"),
        (task_cases.MODELS["roberta"], "9ff3619b7948d9bd"),
        (task_cases.MODELS["llama_span"], "2c7154435be631e4"),
    ],
)
def test_digests_are_those_that_release_0_1_0_stored_with_its_adapters(write, digest, tmp_path):
    assert load_model(write(tmp_path)).base_digest == digest


def test_a_weight_outside_the_layers_that_is_not_used_is_named(tmp_path, capsys):
    weights = {**tiny.random_weights(tiny.CONFIG), "v_head.weight": np.ones((1, 48), np.float32)}
    save_file(weights, tiny.write_model(tmp_path) / "model.safetensors", metadata={"format": "pt"})
    load_model(tmp_path)
    assert "does not use: v_head.weight" in capsys.readouterr().err


def test_a_causal_model_with_no_family_loads_from_a_folder_of_paddlenlp(tmp_path):
    from paddlenlp.transformers import GPTConfig, GPTForCausalLM

    config = GPTConfig(vocab_size=258, hidden_size=32, intermediate_size=40, num_hidden_layers=1, num_attention_heads=2)
    stock = GPTForCausalLM(config)
    stock.eval()
    stock.save_pretrained(str(tmp_path))
    ids = paddle.to_tensor([TINY_IDS])
    np.testing.assert_array_equal(load_model(tmp_path)(ids).numpy(), stock(ids).numpy())


@pytest.mark.parametrize("kind", tiny_seq2seq.CONFIGS)
def test_an_encoder_decoder_saved_by_paddlenlp_loads(kind, tmp_path):
    source = load_model(tiny_seq2seq.write_model(tmp_path / "source", kind))
    stock = type(source)(source.config)  # BART's head is then a weight of its own
    stock.eval()
    stock.save_pretrained(str(tmp_path / "saved"))
    np.testing.assert_allclose(seq2seq_logits(load_model(tmp_path / "saved")), seq2seq_logits(stock), atol=1e-6)


def test_transformers_5_says_in_another_key_that_flan_does_not_scale(tmp_path):
    old = tiny_seq2seq.write_model(tmp_path / "4", "flan")
    new = tiny_seq2seq.write_model(tmp_path / "5", "flan", tie_word_embeddings=True, scale_decoder_outputs=False)
    np.testing.assert_array_equal(seq2seq_logits(load_model(new)), seq2seq_logits(load_model(old)))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("t5", {"relative_attention_max_distance": 64}, "relative_attention_max_distance=64"),
        ("t5", {"feed_forward_proj": "gated-relu"}, "feed_forward_proj"),
        ("t5", {"num_layers": 1}, "has no place"),
        ("t5", {"num_layers": 3}, "lacks"),
        ("t5", {"d_ff": "wide"}, "d_ff must be a positive integer"),
        ("flan", {"tie_word_embeddings": True}, "a head of its own"),
        ("bart", {"encoder_layerdrop": 0.1}, "encoder_layerdrop"),
        ("bart", {"d_model": 64}, "has shape"),
    ],
)
def test_an_encoder_decoder_that_would_compute_something_else_is_refused(kind, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_model(tiny_seq2seq.write_model(tmp_path, kind, **changes))


def test_bart_without_its_head_loads(tmp_path):
    """facebook/bart-base is stored so."""
    weights = {name.removeprefix("model."): array for name, array in tiny_seq2seq.random_weights("bart").items()}
    del weights["final_logits_bias"]
    save_file(weights, tiny_seq2seq.write_model(tmp_path, "bart") / "model.safetensors", metadata={"format": "pt"})
    model = load_model(tmp_path)
    assert not model.final_logits_bias.numpy().any()
    assert np.array_equal(model.lm_head_weight.numpy(), weights["shared.weight"])
    first_linear = model.bart.encoder.encoder.layers[0].linear1
    assert np.array_equal(first_linear.weight.numpy().T, weights["encoder.layers.0.fc1.weight"])


def test_the_first_t5_files_load_with_their_table_that_is_never_read(tmp_path):
    weights = tiny_seq2seq.random_weights("t5")
    weights["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = np.ones((32, 3), np.float32)
    expected = load_model(tiny_seq2seq.write_model(tmp_path, "t5")).base_digest
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    assert load_model(tmp_path).base_digest == expected


def test_the_first_bert_files_load_with_tensorflows_names_and_a_pretraining_head(tmp_path):
    expected = load_model(tiny_tasks.write_encoder(tmp_path)).base_digest
    weights = {"cls.predictions.bias": np.ones(3, np.float32)}
    for name, array in load_file(tmp_path / "model.safetensors").items():
        old_name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        weights[f"bert.{old_name}"] = array.copy()
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    assert load_model(tmp_path).base_digest == expected


@pytest.mark.parametrize("class_name", ["BertForSequenceClassification", "BertForQuestionAnswering"])
def test_a_task_model_saved_by_paddlenlp_loads(class_name, tmp_path):
    from paddlenlp import transformers

    config = transformers.BertConfig(**{**tiny_tasks.CONFIG, "use_cache": False, "initializer_range": 0.2})
    stock = getattr(transformers, class_name)(config)
    stock.eval()
    stock.save_pretrained(str(tmp_path))
    expected = stock(**{key: paddle.to_tensor(value) for key, value in task_cases.batch("bert").items()})
    if isinstance(expected, tuple):
        expected = paddle.stack(expected, -1)
    np.testing.assert_allclose(task_outputs(load_model(tmp_path), "bert")[0], expected[0].numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mpnet"}, "'mpnet' are not read"),
        ({"model_type": "gemma"}, "'gemma' model with a task's head"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_hidden_layers": 3}, "lacks 16"),
        ({"task_head": {"format_version": 2}}, "newer"),
        ({"task_head": {"format_version": 1}}, "damaged"),
        ({"task_head": {"format_version": 1, "heads": {}, "active": "gone"}}, "damaged"),
    ],
)
def test_a_task_model_that_would_be_computed_wrongly_is_refused(changes, message, tmp_path):
    path = task_cases.MODELS["bert"](tmp_path) / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    with pytest.raises(UserError, match=message):
        load_model(tmp_path)


def test_a_classifier_without_its_pooler_is_refused(tmp_path):
    path = task_cases.MODELS["bert"](tmp_path) / "model.safetensors"
    weights = {name: array.copy() for name, array in load_file(path).items() if "pooler" not in name}
    save_file(weights, path, metadata={"format": "pt"})
    with pytest.raises(UserError, match="lacks 2"):
        load_model(tmp_path)
