"""Loads a causal language model from a hub name, a Hugging Face folder, a PaddleNLP folder or one of our runs."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.checkpoint.adapters.files import load_all
from paddle_trainers.checkpoint.adapters.index import base_of_adapters, is_adapter_folder, read_saved
from paddle_trainers.checkpoint.adapters.lora_files import CONFIG_FILE, base_of, is_lora_folder, load_lora
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models import layout
from paddle_trainers.models.config import CONVERTIBLE, read_model_config
from paddle_trainers.models.families import family_of
from paddle_trainers.models.head_spec import describe_heads, heads_in
from paddle_trainers.models.hub import model_folder
from paddle_trainers.models.tensors import fill, unique_weights
from paddle_trainers.models.weights import is_torch_layout, read_weights, sample_digest, weight_files
from paddle_trainers.runners.task_model import with_heads
from paddle_trainers.storage import read_json_object


def model_class(config: dict[str, Any], folder: Path, suffix: str = "") -> Any:
    from paddlenlp.transformers.auto.modeling import MAPPING_NAMES

    names = [name for name, module in MAPPING_NAMES.items() if module == config["model_type"]]
    found = [getattr(import_module("paddlenlp.transformers"), f"{name}ForCausalLM{suffix}", None) for name in names]
    if not any(found):
        raise UserError(
            f"{folder} holds a {config['model_type']!r} model, for which PaddleNLP has no ForCausalLM{suffix} class. "
            f"Choose a model of one of these types: {', '.join(CONVERTIBLE)}."
        )
    return next(filter(None, found))


@contextmanager
def default_dtype(dtype: str) -> Iterator[None]:
    before = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype(before)


def construct(cls: Any, config: Any) -> Any:
    if config.model_type != "llama":
        return cls(config)
    # Each layer would build its own rotary table: 4 GB for Llama 3.1. Build them tiny, then share one of full size.
    length, config.max_position_embeddings = config.max_position_embeddings, 1
    model = cls(config)
    config.max_position_embeddings = length
    attentions = [layer.self_attn for layer in model.llama.layers]
    if not config.use_long_sequence_strategies and config.rope:
        attentions[0].max_position_embeddings = length
        attentions[0]._init_rope()
        for attention in attentions:
            attention.max_position_embeddings, attention.rotary_emb = length, attentions[0].rotary_emb
    return model


def _load_weights(model: Any, config: dict[str, Any], files: list[Path], from_torch: bool) -> str:
    """Fills the model, and returns a digest of the weights."""
    digests, tied = {}, bool(model.config.tie_word_embeddings)

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for name, array in read_weights(files):
            stored = layout.from_torch(name, array, model.base_model_prefix, tied) if from_torch else (name, array)
            for key, part in layout.unfused(*stored, config) if config["model_type"] in CONVERTIBLE else [stored]:
                digests[key] = sample_digest(part)
                yield key, part

    targets, source = unique_weights(model), files[0].parent
    known = paddle.nn.Layer.state_dict(model)
    unused = [name for name in fill(targets, arrays(), source) if name not in known and "rotary_emb" not in name]
    if any(".layers." in name for name in unused):
        raise UserError(
            f"{source} holds {unused[0]}, for which its config.json has no place. Use files that belong together."
        )
    if unused:
        notice(f"{source} holds weights that the model does not use: {', '.join(unused[:3])}.")
    return hashlib.sha256(b"".join(digests[name] for name in sorted(targets))).hexdigest()[:16]


def recorded_name(name_or_path: str | os.PathLike[str], folder: Path) -> str:
    return str(folder.resolve() if Path(name_or_path).expanduser().is_dir() else name_or_path)


def saved_heads(folder: Path) -> dict[str, Any]:
    """The `task_head` entry of a run that trained a head beside LoRA or adapters; empty for any other folder."""
    if is_adapter_folder(folder):
        saved = read_saved(folder)
        specs = {name: spec for name, (spec, _) in saved.heads.items()}
        return {"task_head": describe_heads(specs, saved.active_head)} if saved.active_head else {}
    heads = read_json_object(folder / CONFIG_FILE).get("task_head") if (folder / CONFIG_FILE).exists() else None
    return {"task_head": heads} if heads else {}


def base_model_of(folder: Path) -> str | None:
    """The model that a folder of adapters or of LoRA weights adds to; None for a whole model."""
    return (
        base_of_adapters(folder) if is_adapter_folder(folder) else base_of(folder) if is_lora_folder(folder) else None
    )


def config_of(name_or_path: str) -> dict[str, Any]:
    """The model's config, or its base model's if it is a folder of adapters, without fetching any weights."""
    folder = model_folder(name_or_path, weights=False)
    return config_of(base) | saved_heads(folder) if (base := base_model_of(folder)) else read_model_config(folder)


def tokenizer_folder(name_or_path: str) -> Path:
    folder = model_folder(name_or_path, weights=False)
    return tokenizer_folder(base) if not any(folder.glob("tokenizer*")) and (base := base_model_of(folder)) else folder


def load_model(
    name_or_path: str | os.PathLike[str], *, dtype: str = "float32", pretrained: bool = True, **overrides: Any
) -> Any:
    """A PaddleNLP model, in evaluation mode, with every weight accounted for.

    A folder of LoRA weights or adapters gives its base model with those on it. With `pretrained=False` the weights are
    random, and the folder needs only config.json. `overrides` are set on the config, as `use_flash_attention=True`.
    """
    from paddlenlp.transformers.model_utils import no_init_weights

    folder = model_folder(name_or_path, weights=pretrained)
    if is_adapter_folder(folder):
        return load_all(load_model(base_of_adapters(folder), dtype=dtype, **overrides), folder)
    if is_lora_folder(folder):
        base = load_model(base_of(folder), dtype=dtype, **overrides)
        if heads := saved_heads(folder):
            base = with_heads(base, *heads_in({**base.config.to_dict(), **heads}, folder))
        return load_lora(base, folder)
    if dtype not in ("float32", "float16", "bfloat16"):
        raise UserError(f"dtype must be float32, float16 or bfloat16, not {dtype!r}.")
    settings = read_model_config(folder)
    if family := family_of(settings):
        return family.load(folder, settings, str(name_or_path), dtype=dtype, pretrained=pretrained, **overrides)
    files = weight_files(folder) if pretrained else []
    from_torch = bool(files) and is_torch_layout(files)
    if settings["model_type"] in CONVERTIBLE:
        settings.update(fuse_attention_qkv=False, fuse_attention_ffn=False)
    elif from_torch:
        raise UserError(
            f"{folder} holds Hugging Face weights of a {settings['model_type']!r} model. Those are read for "
            f"{', '.join(CONVERTIBLE)}; any other architecture needs a folder saved by PaddleNLP."
        )
    cls = model_class(settings, folder)
    config = cls.config_class(**{**settings, **overrides, "dtype": dtype, "architectures": [cls.__name__]})
    with default_dtype(dtype):
        if pretrained:
            with no_init_weights(), paddle.LazyGuard():
                model = construct(cls, config)
        else:
            model = construct(cls, config)
    # What a LoRA result and a resumed run use to find, and to recognise, the weights that they started from.
    model.base_digest = _load_weights(model, settings, files, from_torch) if pretrained else None
    model.base_name = recorded_name(name_or_path, folder)
    model.eval()
    return model
