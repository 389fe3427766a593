"""A model's config.json, from transformers 4 or 5 or from PaddleNLP, in the keys that PaddleNLP reads. No Paddle."""

from pathlib import Path
from typing import Any

from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object

# Architectures whose Hugging Face weights are known to give the same logits here.
CONVERTIBLE = ("llama", "mistral", "qwen2")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SEQ2SEQ = ("t5", "bart")
_SEQ2SEQ_SIZES = (
    *("vocab_size", "d_model", "d_kv", "d_ff", "num_layers", "num_decoder_layers", "num_heads", "encoder_layers"),
    *("decoder_layers", "encoder_attention_heads", "decoder_attention_heads", "encoder_ffn_dim", "decoder_ffn_dim"),
)
_SEQ2SEQ_VALUES = {
    "feed_forward_proj": ("relu", "gated-gelu", "gated-silu"),
    "relative_attention_max_distance": (128,),
    "activation_function": ("gelu", "relu"),
    **dict.fromkeys(("encoder_layerdrop", "decoder_layerdrop"), (0,)),
}
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# How a model was once run or stored, which says nothing about what it computes.
_RUN_KEYS = (
    *("dtype", "torch_dtype", "auto_map", "transformers_version", "_name_or_path", "pretraining_tp", "layer_types"),
    *("use_flash_attention", "use_fused_rms_norm", "use_fused_rope", "use_fused_linear_cross_entropy", "recompute"),
    *("tensor_parallel_degree", "tensor_parallel_rank", "pipeline_parallel_degree", "sequence_parallel", "head_dim"),
)


def _refuse(path: Path, feature: str) -> UserError:
    return UserError(f"{path} asks for {feature}, which PaddleNLP's model would compute wrongly. Choose another model.")


def _translate_rope(config: dict[str, Any], path: Path) -> None:
    rope = {**(config.pop("rope_scaling", None) or {}), **(config.pop("rope_parameters", None) or {})}
    if "rope_theta" in rope:
        config["rope_theta"] = rope["rope_theta"]
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise _refuse(path, "partial_rotary_factor")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return
    if config["model_type"] != "llama" or kind not in ("llama3", "linear"):
        raise _refuse(path, f"RoPE scaling of type {kind!r}")
    keys = _LLAMA3_KEYS if kind == "llama3" else ("factor",)
    if missing := [key for key in keys if key not in rope]:
        raise UserError(f"{path}: RoPE scaling of type {kind!r} needs {missing[0]}. Restore the file from its source.")
    if kind == "llama3":
        config["rope_scaling"] = {"rope_type": kind, **{key: rope[key] for key in keys}}
    else:
        config.update(rope_scaling_type=kind, rope_scaling_factor=rope["factor"])


def _check_features(config: dict[str, Any], path: Path) -> None:
    for key in _SIZES:
        if type(config.get(key)) is not int or config[key] < 1:
            raise UserError(f"{path}: {key} must be a positive integer, not {config.get(key)!r}. Correct the file.")
    head_size = config["hidden_size"] / config["num_attention_heads"]
    if config.get("head_dim") not in (None, head_size):
        raise _refuse(path, f"head_dim={config['head_dim']} (not hidden_size / num_attention_heads)")
    if head_size % 2 or config["num_attention_heads"] % (config.get("num_key_value_heads") or 1):
        raise UserError(f"{path}: hidden_size and the head counts do not divide into heads of even size. Correct them.")
    plain = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_interleaved": False}
    if config["model_type"] != "qwen2":
        plain["attention_dropout"] = False
    if config["model_type"] == "mistral":
        plain["tie_word_embeddings"] = False
    for key, value in plain.items():
        if config.get(key) not in (None, value):
            raise _refuse(path, f"{key}={config[key]!r}")
    window = config.get("sliding_window")
    slides = config.get("use_sliding_window", config["model_type"] == "mistral")
    if slides and window and window < config.get("max_position_embeddings", 2048):
        raise _refuse(path, f"sliding_window={window}")


def _check_seq2seq(config: dict[str, Any], path: Path) -> None:
    for key, value in config.items():
        if key in _SEQ2SEQ_SIZES and value is not None and (type(value) is not int or value < 1):
            raise UserError(f"{path}: {key} must be a positive integer, not {value!r}. Correct the file.")
        if key in _SEQ2SEQ_VALUES and value not in _SEQ2SEQ_VALUES[key]:
            raise _refuse(path, f"{key}={value!r}")
    # transformers 5 says here what tie_word_embeddings says to PaddleNLP: that T5 scales its output by d_model ** -0.5.
    if "scale_decoder_outputs" in config:
        config["tie_word_embeddings"] = config.pop("scale_decoder_outputs")


def read_model_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.exists():
        raise UserError(f"{folder} has no config.json, so it is not a model. Name a model folder or a hub name.")
    config = read_json_object(path)
    if not isinstance(config.get("model_type"), str):
        raise UserError(f'{path} has no model_type. Add it, such as "model_type": "llama".')
    quantization = config.pop("quantization_config", None) or {}
    if quantization.get("quant_method") or quantization.get("weight_quantize_algo"):
        raise _refuse(path, "quantized weights (quantization_config)")
    if config["model_type"] in CONVERTIBLE:
        _check_features(config, path)
        _translate_rope(config, path)
    if config["model_type"] in SEQ2SEQ:
        _check_seq2seq(config, path)
    return {key: value for key, value in config.items() if key not in _RUN_KEYS}


def context_length(config: dict[str, Any]) -> int | None:
    """The most positions that the model's tables cover."""
    length = config.get("max_position_embeddings")
    if not length or config.get("alibi") or config.get("rope_scaling_type") == "dynamic_ntk":
        return None
    return int(length * (config.get("rope_scaling_factor", 1) if config.get("rope_scaling_type") else 1))


def decoder_start_id(config: Any) -> int:
    """The token that an encoder-decoder's text follows. T5 starts with its padding."""
    for name in ("decoder_start_token_id", "pad_token_id" if config.model_type == "t5" else "bos_token_id"):
        if (token := getattr(config, name, None)) is not None:
            return int(token)
    raise UserError("The model's config does not say how a text starts. Set decoder_start_token_id in it.")
