"""Writes a model's weights into a GGUF file, a tensor at a time, under llama.cpp's names and in its order of axes."""

import logging
import math
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from paddle_trainers.checkpoint.export.llama_cpp.architecture import Architecture
from paddle_trainers.checkpoint.export.llama_cpp.vocabulary import Vocabulary
from paddle_trainers.framework import paddle
from paddle_trainers.models.tensors import peek, unique_weights
from paddle_trainers.models.weight_names import NameTable
from paddle_trainers.models.weights import GGUF_FILE

logging.getLogger("gguf").setLevel(logging.WARNING)  # it describes each file that it writes

_TYPES = {
    "float32": (TensorType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (TensorType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (TensorType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (TensorType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_KEY_TYPES = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, str: gguf.GGUFValueType.STRING}
# Every family's layers have these paths here, and so these names there.
_NAMES = NameTable(
    {
        "embed_tokens": "token_embd",
        "embed_positions": "position_embd",
        "layers.*.input_layernorm": "blk.*.attn_norm",
        "layers.*.self_attn.q_proj": "blk.*.attn_q",
        "layers.*.self_attn.k_proj": "blk.*.attn_k",
        "layers.*.self_attn.v_proj": "blk.*.attn_v",
        "layers.*.self_attn.qkv_proj": "blk.*.attn_qkv",
        "layers.*.self_attn.q_norm": "blk.*.attn_q_norm",
        "layers.*.self_attn.k_norm": "blk.*.attn_k_norm",
        "layers.*.self_attn.o_proj": "blk.*.attn_output",
        "layers.*.self_attn.output_norm": "blk.*.post_attention_norm",
        "layers.*.post_attention_layernorm": "blk.*.ffn_norm",
        "layers.*.mlp.gate_proj": "blk.*.ffn_gate",
        "layers.*.mlp.up_proj": "blk.*.ffn_up",
        "layers.*.mlp.gate_up_proj": "blk.*.ffn_up",
        "layers.*.mlp.down_proj": "blk.*.ffn_down",
        "layers.*.mlp.output_norm": "blk.*.post_ffw_norm",
        "norm": "output_norm",
        "lm_head": "output",
    }
)
_EMBEDDING = "token_embd.weight"
_HEAD = "output.weight"


def rounded(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    """The values that the file holds of this weight."""
    rows = _turned(name, array)
    tensor_type = _tensor_type(rows, dtype)
    return _turned(name, gguf.dequantize(_stored(rows, tensor_type), tensor_type))


def write_gguf(
    model: paddle.nn.Layer, folder: Path, architecture: Architecture, vocabulary: Vocabulary, dtype: str
) -> None:
    """`model` is a plain one in float32."""
    arrays = {**_weights(model, architecture), **architecture.tables}
    with closing(gguf.GGUFWriter(folder / GGUF_FILE, architecture.form.architecture)) as writer:
        writer.add_file_type(_TYPES[dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_keys(writer, architecture)
        vocabulary.add_to(writer, size=len(arrays[_EMBEDDING]))
        for name, array in arrays.items():
            tensor_type = _tensor_type(array, dtype)
            size = math.prod(gguf.quant_shape_to_byte_shape(array.shape, tensor_type))
            writer.add_tensor_info(name, array.shape, array.dtype, size, tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, array in arrays.items():
            writer.write_tensor_data(_stored(_for_llama_cpp(name, array, architecture), _tensor_type(array, dtype)))


def _weights(model: paddle.nn.Layer, architecture: Architecture) -> dict[str, np.ndarray]:
    """Views of the model's own memory."""
    arrays = {
        _NAMES.to_torch(name.removeprefix(f"{model.base_model_prefix}.")): _turned(name, peek(tensor))
        for name, tensor in unique_weights(model).items()
    }
    architecture.check_head(is_tied=_HEAD not in arrays)
    if architecture.form.head == "own":
        arrays.setdefault(_HEAD, arrays[_EMBEDDING])
    return arrays


def _add_keys(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    for key, value in architecture.keys.items():
        writer.add_key_value(f"{architecture.form.architecture}.{key}", value, _KEY_TYPES[type(value)])


def _turned(name: str, array: np.ndarray) -> np.ndarray:
    """A linear layer's matrix is [in, out] in Paddle and [out, in] in GGUF. A table is the same in both."""
    return array if ".embed_" in name else array.T


def _for_llama_cpp(name: str, array: np.ndarray, architecture: Architecture) -> np.ndarray:
    """No family's quirk changes a matrix's values, so they are still those that `rounded` gives."""
    if name.endswith("norm.weight"):
        return array + np.float32(architecture.options.norm_offset)
    if architecture.reorders_heads and (".attn_q." in name or ".attn_k." in name):
        head_dim = architecture.options.head_dim
        halves = np.arange(len(array)).reshape(-1, 2, head_dim // 2)
        return array[halves.transpose(0, 2, 1).ravel()]
    return array


def _tensor_type(array: np.ndarray, dtype: str) -> TensorType:
    """llama.cpp takes vectors only in float32, and Q8_0 only for rows of whole blocks."""
    if array.ndim == 1:
        return TensorType.F32
    tensor_type, _ = _TYPES[dtype]
    block_size, _ = gguf.GGML_QUANT_SIZES[tensor_type]
    return TensorType.F16 if array.shape[1] % block_size else tensor_type


def _stored(array: np.ndarray, tensor_type: TensorType) -> np.ndarray:
    return gguf.quantize(np.ascontiguousarray(array), tensor_type)
