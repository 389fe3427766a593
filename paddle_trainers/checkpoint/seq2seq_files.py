"""Loads T5 and BART as PaddleNLP's models, and writes them as transformers reads them."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.checkpoint.loading import default_dtype
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.tensors import fill, to_array, unique_weights
from paddle_trainers.models.weights import (
    MODEL_FILES,
    is_torch_layout,
    read_weights,
    sample_digest,
    weight_files,
    write_weights,
)
from paddle_trainers.storage import read_json_object, write_json

_TOKEN_KEYS = (
    *("pad_token_id", "bos_token_id", "eos_token_id"),
    *("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id"),
)
_SHAPE_KEYS = {
    "t5": (
        *("d_kv", "d_ff", "num_layers", "num_decoder_layers", "num_heads", "relative_attention_num_buckets"),
        *("dropout_rate", "layer_norm_epsilon", "initializer_factor", "feed_forward_proj"),
    ),
    "bart": (
        *("encoder_layers", "encoder_ffn_dim", "encoder_attention_heads", "decoder_layers", "decoder_ffn_dim"),
        *("decoder_attention_heads", "max_position_embeddings", "activation_function", "scale_embedding", "init_std"),
        *("dropout", "attention_dropout", "activation_dropout"),
    ),
}
# Where transformers has another default than PaddleNLP.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "t5": {"decoder_start_token_id": 0},
    "bart": {"attention_dropout": 0.0, "activation_dropout": 0.0},
}
_BART_NAMES = (
    (r"^bart\.", "model."),
    (r"\.(encoder|decoder)\.\1[._]", r".\1."),
    (r"\.cross_attn\.", ".encoder_attn."),
    (r"\.linear(\d)\b", r".fc\1"),
    (r"\.norm1\.", ".self_attn_layer_norm."),
    (r"(decoder.*)\.norm2\.", r"\1.encoder_attn_layer_norm."),
    (r"\.norm[23]\.", ".final_layer_norm."),
    (r"^lm_head_weight$", "lm_head.weight"),
)
_EMBEDDING = re.compile(r"(^|\.)(shared|embed_tokens)\.weight$")
_HEADS = ("lm_head.weight", "lm_head_weight")
# The first T5 files hold a table for cross-attention, which no version of the model reads.
_NEVER_READ = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def torch_name(path: str) -> str:
    """What transformers calls the layer or weight at this path of PaddleNLP's model."""
    if path.startswith("t5."):
        return path.removeprefix("t5.")
    for pattern, replacement in _BART_NAMES:
        path = re.sub(pattern, replacement, path)
    return path


def _transposed(model: Any) -> set[str]:
    """PyTorch stores a linear layer as [out, in], and Paddle as [in, out]."""
    return {f"{path}.weight" for path, layer in model.named_sublayers() if isinstance(layer, paddle.nn.Linear)}


def _take_ends(
    arrays: dict[str, np.ndarray], config: Any, from_torch: bool, folder: Path
) -> tuple[np.ndarray, np.ndarray | None]:
    """Takes out the embedding, under any of its names, and the head as [tokens, width] unless it is the embedding."""
    tables = [arrays.pop(name) for name in list(arrays) if _EMBEDDING.search(name)]
    heads = [arrays.pop(name) for name in _HEADS if name in arrays]
    heads = [head.T if config.model_type == "t5" and not from_torch else head for head in heads]
    if not tables and not (heads and config.tie_word_embeddings):
        raise UserError(f"{folder} lacks the model's embedding. Fetch the files again.")
    table = (tables or heads)[0]
    if not config.tie_word_embeddings:
        return table, (heads or tables)[0]
    if not heads or np.array_equal(heads[0], table):
        return table, None
    if config.model_type == "t5":
        raise UserError(
            f"{folder} holds a head of its own, and its config.json ties the head to the embedding. Correct it."
        )
    return table, heads[0]  # PaddleNLP's own BART trains the two apart


def _load_weights(
    model: Any,
    arrays: dict[str, np.ndarray],
    table: np.ndarray,
    head: np.ndarray | None,
    from_torch: bool,
    folder: Path,
) -> str:
    """Fills the model, and returns a digest of the weights."""
    targets, linear, digests = unique_weights(model), _transposed(model), {}
    arrays.pop(_NEVER_READ, None)

    def stored(path: str) -> np.ndarray | None:
        if _EMBEDDING.search(path) or (path in _HEADS and head is None):
            return table
        if path in _HEADS and head is not None:
            return head.T if path in linear else head
        name = torch_name(path) if from_torch else path
        # The files of a model without its head lack the first part of each name.
        array = arrays.pop(name if name in arrays else name.partition(".")[2], None)
        if array is None and path == "final_logits_bias":
            return np.zeros(targets[path].shape, np.float32)
        return array.T if array is not None and from_torch and path in linear else array

    def found() -> Iterator[tuple[str, np.ndarray]]:
        for path in targets:
            if (array := stored(path)) is not None:
                digests[path] = sample_digest(array)
                yield path, array

    fill(targets, found(), folder)
    if arrays:
        raise UserError(
            f"{folder} holds {min(arrays)}, for which its config.json has no place. Use files that belong together."
        )
    return hashlib.sha256(b"".join(digests[path] for path in sorted(targets))).hexdigest()[:16]


def _settings(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """What the model computes, and its special tokens. A folder's preferred search, such as num_beams, is left out."""
    kind, path = config["model_type"], folder / "generation_config.json"
    tokens = read_json_object(path) if path.exists() else {}
    config = {**config, **{key: tokens[key] for key in _TOKEN_KEYS if tokens.get(key) is not None}}
    if config.get("force_bos_token_to_be_generated") and config.get("forced_bos_token_id") is None:
        config["forced_bos_token_id"] = config.get("bos_token_id", 0)
    keys = ("vocab_size", "d_model", "tie_word_embeddings", *_SHAPE_KEYS[kind], *_TOKEN_KEYS)
    settings = {**_DEFAULTS[kind], **{key: config[key] for key in keys if key in config}}
    if kind == "t5" and settings.get("bos_token_id") is None:  # PaddleNLP's T5 starts its decoder with this one
        settings["bos_token_id"] = settings["decoder_start_token_id"]
    return settings


def load(folder: Path, config: dict[str, Any], name: str, *, dtype: str, pretrained: bool, **overrides: Any) -> Any:
    from paddlenlp.transformers import BartForConditionalGeneration, T5ForConditionalGeneration
    from paddlenlp.transformers.model_utils import no_init_weights

    cls = T5ForConditionalGeneration if config["model_type"] == "t5" else BartForConditionalGeneration
    settings = {**_settings(folder, config), **overrides, "dtype": dtype, "architectures": [cls.__name__]}
    own = cls.config_class(**settings)
    with default_dtype(dtype), ExitStack() as stack:
        if pretrained:
            files = weight_files(folder)
            arrays, from_torch = dict(read_weights(files)), is_torch_layout(files)
            table, head = _take_ends(arrays, own, from_torch, folder)
            own.tie_word_embeddings = head is None
            stack.enter_context(no_init_weights())
            stack.enter_context(paddle.LazyGuard())
        model = cls(own)
    if own.model_type == "bart" and own.tie_word_embeddings:
        model.lm_head_weight = model.bart.shared.weight
    model.base_digest = _load_weights(model, arrays, table, head, from_torch, folder) if pretrained else None
    model.base_name = str(folder.resolve() if Path(name).expanduser().is_dir() else name)
    model.eval()
    return model


def write_transformers(model: Any, folder: Path) -> None:
    config, linear = model.config, _transposed(model)
    arrays = {
        torch_name(path): to_array(tensor).T if path in linear else to_array(tensor)
        for path, tensor in unique_weights(model).items()
    }
    if config.model_type == "bart" and "model.shared.weight" not in arrays:
        arrays["model.shared.weight"] = arrays.pop("lm_head.weight")
    tied = "lm_head.weight" not in arrays
    if config.model_type == "bart" and not tied:  # transformers then keeps each stack's embedding apart
        arrays |= {
            f"model.{stack}.embed_tokens.weight": arrays["model.shared.weight"] for stack in ("encoder", "decoder")
        }
    write_weights(folder / MODEL_FILES[0], arrays, "pt")
    tokens = {key: getattr(config, key, None) for key in _TOKEN_KEYS}
    keys = ("model_type", "vocab_size", "d_model", *_SHAPE_KEYS[config.model_type], *_TOKEN_KEYS[:4])
    settings = {"architectures": [type(model).__name__], "is_encoder_decoder": True, "tie_word_embeddings": tied}
    settings |= {key: getattr(config, key, None) for key in keys}
    write_json(folder / "config.json", {**settings, "torch_dtype": config.dtype})
    write_json(folder / "generation_config.json", tokens)
