import json
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_trainers import UserError, load_model
from paddle_trainers.framework import paddle
from tests import tiny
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
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "RoPE scaling of type 'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "RoPE scaling of type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 16}, "head_dim=16"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({**TINY["mistral"], "sliding_window": 16}, "sliding_window=16"),
        ({"model_type": "mistral"}, "tie_word_embeddings=True"),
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
