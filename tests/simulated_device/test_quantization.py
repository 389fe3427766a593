"""Quantized weights on a GPU, where the plain reference expands them, and loading a model there."""

import numpy as np
import pytest

from paddle_trainers import load_model
from paddle_trainers.models import tensors
from tests import tiny
from tests.runs import curve, finetune, results

NF4 = {"weight_quantize_algo": "nf4", "weight_double_quant": True}
INT8 = {"weight_quantize_algo": "weight_only_int8"}
BF16 = {"bf16": True, "fp16_opt_level": "O2"}


@pytest.mark.parametrize(
    ("quantization", "on_gpu", "tolerance"),
    [(NF4, {}, 1e-4), (NF4, BF16, 0.01), (INT8, {"fp16": True, "scale_loss": 64, "fast_path": False}, 0.01)],
    ids=["nf4", "nf4-bf16", "int8-fp16-stock"],
)
def test_qlora_follows_the_cpus_curve(quantization, on_gpu, tolerance, gpu, job, tmp_path):
    job["model_name_or_path"] = tiny.write_model(tmp_path / "base", hidden_size=64)
    settings = {**job, **quantization, "lora": True, "do_eval": True, "eval_with_do_generation": True}
    cpu_run = finetune(settings)
    gpu_run = gpu.finetune(1, settings, **on_gpu, output_dir=tmp_path / "gpu")
    assert curve(gpu_run, "loss") == pytest.approx(curve(cpu_run, "loss"), rel=tolerance)
    assert results(gpu_run)["eval_loss"] == pytest.approx(results(cpu_run)["eval_loss"], rel=tolerance)


def weights_and_host_transposes(folder):
    transposed = []
    for_paddle = tensors._for_paddle

    def watched(array, dtype):
        transposed.append(not array.flags.c_contiguous)
        return for_paddle(array, dtype)

    tensors._for_paddle = watched
    weights = tensors.unique_weights(load_model(folder))
    assert not any(weight.place.is_cpu_place() for weight in weights.values())
    return {name: weight.numpy() for name, weight in weights.items()}, transposed


def test_the_device_transposes_the_weights_as_they_load(gpu, tiny_llama):
    ((weights, transposed),) = gpu.call(1, weights_and_host_transposes, tiny_llama)
    assert len(transposed) == len(weights) and not any(transposed)
    for name, weight in tensors.unique_weights(load_model(tiny_llama)).items():
        np.testing.assert_array_equal(weights[name], weight.numpy())
