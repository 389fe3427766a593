"""How the names and shapes of a Llama-like model's weights differ between transformers and PaddleNLP."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def _is_transposed(name: str, tied: bool) -> bool:
    """PyTorch stores a linear layer as [out, in], and Paddle as [in, out]."""
    return name.endswith("_proj.weight") or (name == "lm_head.weight" and not tied)


def from_torch(name: str, array: np.ndarray, prefix: str, tied: bool) -> tuple[str, np.ndarray]:
    own = f"{prefix}.{name.removeprefix('model.')}" if name.startswith("model.") else name
    return own, array.T if _is_transposed(name, tied) else array


def torch_name(name: str, prefix: str) -> str:
    return f"model{name.removeprefix(prefix)}" if name.startswith(f"{prefix}.") else name


def to_torch(name: str, array: np.ndarray, prefix: str, tied: bool) -> tuple[str, np.ndarray]:
    return torch_name(name, prefix), array.T if _is_transposed(name, tied) else array


def unfused(name: str, array: np.ndarray, config: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Splits a weight that PaddleNLP stored with fuse_attention_qkv or fuse_attention_ffn; passes on any other."""
    if ".gate_up_fused_proj." in name:
        for part, half in zip(("gate", "up"), np.split(array, 2, axis=-1), strict=True):
            yield name.replace("gate_up_fused", part), half
    elif ".qkv_proj." in name:  # each group's query heads, then its key head, then its value head
        heads, leading = config["num_attention_heads"], array.shape[:-1]
        groups, size = config.get("num_key_value_heads") or heads, config["hidden_size"] // heads
        parts = np.split(array.reshape(*leading, groups, -1), [-2 * size, -size], axis=-1)
        for part, columns in zip("qkv", parts, strict=True):
            yield name.replace("qkv", part), columns.reshape(*leading, -1)
    else:
        yield name, array
