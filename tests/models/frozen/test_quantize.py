"""Quantized values against those of bitsandbytes, and against the formula for int8."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_trainers import Quantization, UserError, load_model
from paddle_trainers.framework import paddle
from paddle_trainers.models import safetensors_file
from paddle_trainers.models.frozen import quantize
from paddle_trainers.models.frozen.layers import quantization_of
from tests import tiny
from tests.references import record_nf4

RECORDED = load_file(record_nf4.FOLDER / "values.safetensors")
KINDS = {"plain": Quantization("nf4"), "double": Quantization("nf4", double_quant=True)}


def logits(model):
    return model(paddle.to_tensor(record_nf4.IDS))[0].numpy()


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("name", record_nf4.MATRICES)
def test_nf4_codes_and_scales_are_those_of_bitsandbytes(name, has_kernel, monkeypatch):
    monkeypatch.setattr(safetensors_file, "STRIP_BYTES", 1000)
    monkeypatch.setattr(quantize, "_has_kernel", lambda: has_kernel)
    _, block_size = record_nf4.MATRICES[name]
    ours = quantize.to_nf4(record_nf4.matrix(name), Quantization("nf4", block_size))
    np.testing.assert_array_equal(ours.packed, RECORDED[f"{name}.packed"])
    np.testing.assert_array_equal(ours.scales, RECORDED[f"{name}.scales"])


def test_double_quantization_is_that_of_bitsandbytes():
    stored = load_file(record_nf4.FOLDER / "double" / "model.safetensors")
    for name, matrix in tiny.random_weights(tiny.CONFIG).items():
        if name.endswith("_proj.weight"):
            ours = quantize.to_nf4(matrix, KINDS["double"]).scales
            state = json.loads(stored[f"{name}.quant_state.bitsandbytes__nf4"].tobytes())
            np.testing.assert_array_equal(ours.codes, stored[f"{name}.absmax"])
            np.testing.assert_allclose(ours.levels, stored[f"{name}.nested_quant_map"], rtol=3e-7)
            np.testing.assert_allclose(ours.scales, stored[f"{name}.nested_absmax"], rtol=1e-6)
            assert ours.offset == pytest.approx(state["nested_offset"], rel=3e-7)


def test_int8_is_within_half_a_step_and_reaches_127(monkeypatch):
    monkeypatch.setattr(safetensors_file, "STRIP_BYTES", 1000)
    matrix = record_nf4.matrix("odd")
    codes, scales = quantize.to_int8(matrix)
    np.testing.assert_allclose(scales, abs(matrix).max(axis=1) / 127)
    assert (abs(codes * scales[:, None] - matrix) <= 0.5001 * scales[:, None]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_is_quantized_as_it_loads_computes_as_in_bitsandbytes(kind, tiny_llama):
    model = load_model(tiny_llama, quantization=KINDS[kind])
    np.testing.assert_allclose(logits(model), RECORDED[f"{kind}.logits"], atol=2e-5)
    assert model.base_digest == load_model(tiny_llama).base_digest


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_of_bitsandbytes_loads_quantized_or_expanded(kind):
    model = load_model(record_nf4.FOLDER / kind)
    expanded = load_model(record_nf4.FOLDER / kind, quantization="none")
    assert quantization_of(model) == KINDS[kind]
    assert quantization_of(expanded) is None
    assert model.base_digest == expanded.base_digest
    np.testing.assert_allclose(logits(model), RECORDED[f"{kind}.logits"], atol=2e-5)
    np.testing.assert_allclose(logits(expanded), RECORDED[f"{kind}.logits"], atol=2e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda config, arrays, name: arrays.pop(name), "lacks a part of the NF4 matrix"),
        (lambda config, arrays, name: arrays.update({name: arrays[name][1:]}), "is not an NF4 matrix"),
        (lambda config, arrays, name: config.update(bnb_4bit_quant_type="fp4"), "bitsandbytes' fp4"),
        (lambda config, arrays, name: config.update(load_in_4bit=False), "bitsandbytes' int8"),
    ],
)
def test_a_folder_that_is_damaged_or_not_nf4_is_refused(damage, message, tmp_path):
    folder = shutil.copytree(record_nf4.FOLDER / "plain", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    arrays = load_file(folder / "model.safetensors")
    damage(config["quantization_config"], arrays, "model.layers.1.mlp.up_proj.weight.absmax")
    (folder / "config.json").write_text(json.dumps(config))
    save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(UserError, match=message):
        load_model(folder)


def test_a_quantized_folder_is_not_quantized_again():
    with pytest.raises(UserError, match="already quantized, and not to weight_only_int8"):
        load_model(record_nf4.FOLDER / "plain", quantization="weight_only_int8")
