"""Records nf4/: what bitsandbytes makes of the tiny Llama and of some odd matrices. Run it with torch, transformers,
accelerate and bitsandbytes:

    python -m tests.references.record_nf4

nf4/plain and nf4/double are the folders that transformers saves, and values.safetensors has all else.

Delete libbitsandbytes_cpu.so from the installed package first, so that its plain PyTorch kernels run. That library
(0.50.2) expands a matrix wrongly unless its rows are whole blocks, and rounds the 8-bit scales by a coarser table.
"""

import tempfile
from pathlib import Path

import numpy as np

from tests import tiny

FOLDER = Path(__file__).with_name("nf4")
IDS = [[(7 * i * i + 3) % 256 + 2 for i in range(6)]]
# The shape of each matrix, and its block size. The first has an odd count of values, and a short last block.
MATRICES = {"odd": ((37, 45), 64), "small_blocks": ((130, 96), 32), "large_blocks": ((40, 300), 4096)}


def matrix(name):
    shape, _ = MATRICES[name]
    values = np.random.RandomState(0).standard_t(4, shape).astype(np.float32)
    values[3:6] = 0
    return values


def quantized_matrices():
    import torch
    from bitsandbytes import functional

    arrays = {}
    for name, (_, block_size) in MATRICES.items():
        packed, state = functional.quantize_4bit(torch.tensor(matrix(name)), blocksize=block_size, quant_type="nf4")
        arrays[f"{name}.packed"] = packed.numpy().ravel()
        arrays[f"{name}.scales"] = state.absmax.numpy()
    return arrays


def save_quantized(base, kind):
    """Returns the logits of a float32 model with the values that bitsandbytes expands."""
    import torch
    from bitsandbytes import functional
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=kind == "double"
    )
    quantized = AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, dtype="float32", device_map="cpu"
    )
    quantized.save_pretrained(FOLDER / kind)
    (FOLDER / kind / "generation_config.json").unlink()
    expanded = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    for name, weight in quantized.named_parameters():
        if hasattr(weight, "quant_state"):
            expanded.get_parameter(name).data = functional.dequantize_4bit(weight.data, weight.quant_state)
    return expanded(torch.tensor(IDS)).logits.detach().numpy()


def main():
    from safetensors.numpy import save_file

    arrays = quantized_matrices()
    with tempfile.TemporaryDirectory() as scratch:
        base = tiny.write_model(scratch)
        for kind in ("plain", "double"):
            arrays[f"{kind}.logits"] = save_quantized(base, kind)
    save_file(arrays, FOLDER / "values.safetensors")


if __name__ == "__main__":
    main()
