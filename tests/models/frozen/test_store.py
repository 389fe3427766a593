"""A frozen model in fewer bits against a float32 model with the same values, for every family and on both paths."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_trainers import Quantization, add_lora, load_model
from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.checkpoint.identity import model_identity
from paddle_trainers.framework import paddle
from paddle_trainers.models.frozen.layers import QuantizedLinear
from paddle_trainers.models.tensors import assign, to_array
from paddle_trainers.runners.choice import choose_path
from tests import tiny, tiny_seq2seq
from tests.checkpoint.support import seq2seq_logits, task_outputs
from tests.models.decoder.test_against_transformers import greedy_texts, loss_of
from tests.references import family_cases, task_cases

each_path = pytest.mark.parametrize("fast", [True, False], ids=["fast", "stock"])


def in_bfloat16(folder):
    path = str(folder / "model.safetensors")
    arrays = {name: array.astype(ml_dtypes.bfloat16) for name, array in load_file(path).items()}
    save_file(arrays, path, metadata={"format": "pt"})
    return folder


def with_lora(model):
    add_lora(model, 2)
    for layer in lora_layers(model).values():
        assign(layer.lora_B, np.random.RandomState(0).normal(0, 0.1, layer.lora_B.shape))
    return model


def gradients(model):
    trained = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    return np.concatenate([parameter.grad.numpy().ravel() for parameter in trained])


def assert_same_training_and_text(model, reference, fast):
    assert choose_path(model).fast
    loss = loss_of(with_lora(model), fast=fast, backward=True)
    assert loss == pytest.approx(loss_of(with_lora(reference), fast=fast, backward=True), abs=1e-5)
    np.testing.assert_allclose(gradients(model), gradients(reference), atol=2e-5)
    assert greedy_texts(model, fast=fast) == greedy_texts(reference, fast=fast)


def wide_matrices(model):
    return [name for name, weight in model.named_parameters() if weight.ndim == 2 and weight.dtype == paddle.float32]


def expanded(folder, quantized):
    """A float32 model with the values that the quantized one stands for."""
    model = load_model(folder)
    layers = dict(model.named_sublayers())
    paths = [path for path, layer in quantized.named_sublayers() if isinstance(layer, QuantizedLinear)]
    assert paths
    for path in paths:
        values = to_array(dict(quantized.named_sublayers())[path].projection().dense_weight().contiguous())
        original = to_array(layers[path].weight)
        assert np.linalg.norm(values - original) < 0.12 * np.linalg.norm(original)
        assign(layers[path].weight, values)
    return model


@each_path
@pytest.mark.parametrize("case", family_cases.CASES)
def test_a_decoder_stays_in_bfloat16_and_computes_the_same(case, fast, tmp_path):
    folder = in_bfloat16(family_cases.write_model(tmp_path, case))
    model = load_model(folder, frozen=True)
    reference = load_model(folder)
    assert set(wide_matrices(model)) <= {"gpt2.embed_positions.weight"}
    assert_same_training_and_text(model, reference, fast)
    assert model_identity(model) == model_identity(reference)


@pytest.mark.parametrize("options", [{"frozen": True}, {"quantization": "nf4"}], ids=["bfloat16", "nf4"])
@pytest.mark.parametrize("case", ["bert", "xlm_span", "llama", "t5", "flan", "bart"])
def test_encoders_task_models_and_encoder_decoders_do_too(case, options, tmp_path):
    if case in task_cases.MODELS:
        task_cases.MODELS[case](tmp_path)
    else:
        tiny_seq2seq.write_model(tmp_path, case)
    model = load_model(in_bfloat16(tmp_path), **options)
    reference = expanded(tmp_path, model) if "quantization" in options else load_model(tmp_path)
    assert not [name for name in wide_matrices(model) if "_proj" in name or "linear" in name or "Dense" in name]
    outputs = [
        task_outputs(each, case) if case in task_cases.MODELS else seq2seq_logits(each) for each in (model, reference)
    ]
    np.testing.assert_allclose(*outputs, atol=2e-5)


def test_float32_files_are_not_rounded(tiny_llama):
    assert wide_matrices(load_model(tiny_llama, frozen=True)) == wide_matrices(load_model(tiny_llama))


@each_path
@pytest.mark.parametrize(
    ("case", "quantization"),
    [("qwen2", "nf4"), ("phi3", Quantization("nf4", 32, True, 32)), ("gpt2", "weight_only_int8")],
)
def test_a_quantized_decoder_computes_what_its_values_say(case, quantization, fast, tmp_path):
    folder = in_bfloat16(family_cases.write_model(tmp_path, case))
    model = load_model(folder, quantization=quantization)
    assert_same_training_and_text(model, expanded(folder, model), fast)


def test_a_random_frozen_model_needs_only_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**tiny.CONFIG, "torch_dtype": "bfloat16"}))
    model = load_model(tmp_path, pretrained=False, quantization="nf4")
    assert wide_matrices(model) == []
    assert loss_of(model) == pytest.approx(np.log(tiny.CONFIG["vocab_size"]), rel=0.05)
    assert loss_of(model) != pytest.approx(np.log(tiny.CONFIG["vocab_size"]), rel=1e-5)
