import json

import ml_dtypes
import numpy as np
from gguf import GGUFReader
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from paddle_trainers import add_lora, load_model
from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.checkpoint.contents import save_weights
from paddle_trainers.framework import paddle
from paddle_trainers.models.tensors import assign
from paddle_trainers.runners.stock import logits_of
from tests import tiny


def logits(model, ids):
    with paddle.no_grad():
        return logits_of(model(input_ids=paddle.to_tensor([ids]))).numpy()[0]


def published_in(dtype, folder):
    """Rounds the folder's model, and has its config say so."""
    path = str(folder / "model.safetensors")
    numpy_type = ml_dtypes.bfloat16 if dtype == "bfloat16" else np.float16
    save_file({name: array.astype(numpy_type) for name, array in load_file(path).items()}, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "torch_dtype": dtype}))
    return folder


def lora_run(base, folder, strength=0.05, **options):
    """A folder of LoRA weights whose B has this standard deviation."""
    model = add_lora(load_model(base), 2, **options)
    for number, layer in enumerate(lora_layers(model).values()):
        assign(layer.lora_B, np.random.RandomState(number).normal(0, strength, layer.lora_B.shape))
    folder.mkdir()
    save_weights(model, folder, 0)
    return folder


def model_with_tokenizer(folder, tokenizer: Tokenizer, **settings):
    """A tiny Llama whose embedding has some rows to spare."""
    tiny.write_model(folder, vocab_size=tokenizer.get_vocab_size() + 3, bos_token_id=None, eos_token_id=None)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>", **settings}))
    return folder


def gguf_keys(path):
    return {name: field.contents() for name, field in GGUFReader(path).fields.items()}
