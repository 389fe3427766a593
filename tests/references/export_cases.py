"""Tiny LoRA results whose exports record_export.py has transformers and peft read."""

import numpy as np

from paddle_trainers import load_model
from paddle_trainers.adapters.lora import add_lora, lora_layers
from paddle_trainers.checkpoint.contents import save_weights
from paddle_trainers.cli.main import main
from paddle_trainers.framework import paddle
from paddle_trainers.models.tensors import assign
from tests import tiny

IDS = np.random.RandomState(0).randint(2, 258, 40).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
UNTIED = {"tie_word_embeddings": False}
# Changes to the model's config, and the adapter's settings.
CASES = {
    "tied": ({}, {}),
    "untied, rslora": (UNTIED, {"rslora": True}),
    "llama3": ({"rope_scaling": {"rope_type": "llama3", **LLAMA3}}, {"target_modules": ["q_proj", "v_proj"]}),
    "linear": ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {"target_modules": [r".*\.1\.mlp\..*"]}),
    "qwen2": ({"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}, {"alpha": 2.5}),
    "mistral": ({"model_type": "mistral", "architectures": ["MistralForCausalLM"], **UNTIED}, {}),
}


def logits(model):
    model.eval()
    output = model(input_ids=paddle.to_tensor([IDS]))
    return (output if isinstance(output, paddle.Tensor) else output[0]).numpy()[0]


def export_case(name, folder):
    """Writes base/, run/ and its two exports, merged/ and adapter/. Returns the model, with its adapter unmerged."""
    changes, options = CASES[name]
    model = add_lora(load_model(tiny.write_model(folder / "base", **changes)), 2, **options)
    for number, layer in enumerate(lora_layers(model).values()):
        assign(layer.lora_B, np.random.RandomState(number).normal(0, 0.2, layer.lora_B.shape))
    (folder / "run").mkdir()
    save_weights(model, folder / "run", 0)
    assert main(["export", str(folder / "run"), "--to", str(folder / "merged")]) == 0
    assert main(["export", str(folder / "run"), "--to", str(folder / "adapter"), "--adapter"]) == 0
    return model
