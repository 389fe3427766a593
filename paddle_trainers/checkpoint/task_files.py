"""Task models from and to folders: those of transformers, of PaddleNLP, and of our runs."""

import hashlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.checkpoint import export
from paddle_trainers.checkpoint.loading import construct, default_dtype, model_class, recorded_name
from paddle_trainers.checkpoint.task_layout import POOLER, backbone_prefix, class_name, native_layers, torch_places
from paddle_trainers.console import notice
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models import encoders, layout
from paddle_trainers.models.config import CONVERTIBLE
from paddle_trainers.models.families import ENCODERS, is_encoder
from paddle_trainers.models.head_spec import (
    PROBLEM_TYPES,
    HeadSpec,
    describe_heads,
    heads_in,
    own_pooling,
    write_pooling,
)
from paddle_trainers.models.tensors import fill, to_array, unique_weights
from paddle_trainers.models.weights import (
    MODEL_FILES,
    is_torch_layout,
    read_weights,
    sample_digest,
    weight_files,
    write_weights,
)
from paddle_trainers.runners.task_model import TaskModel, as_task_model, with_heads
from paddle_trainers.storage import write_json

HEAD_FILE = "head.safetensors"  # a head for which transformers has no class


def _own_arrays(model: TaskModel, files: list[Path], native: bool) -> Iterator[tuple[str, np.ndarray]]:
    """The files' weights under the model's names. `native` says that the head is as another library stores it."""
    places, prefix = torch_places(model), model.base_model_prefix
    ours = {theirs: (name, transposed) for name, (theirs, transposed) in places.items()}
    from_torch, config = is_torch_layout(files), model.config.to_dict()
    if "qa_outputs.weight" in ours and not from_torch:  # PaddleNLP's name for it
        ours |= {f"classifier.{part}": ours[f"qa_outputs.{part}"] for part in ("weight", "bias")}
    for stored, array in read_weights(files):
        first, _, rest = stored.partition(".")
        inner = rest if first in (prefix, "roberta", "model", "transformer") else stored
        inner = inner.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        name, transposed = ours.get(inner, (stored, False))
        if from_torch:
            array = array.T if transposed else array
        elif not (native and name.startswith("heads.")):
            name = stored if first in ("heads", "lm_head") else f"{prefix}.{inner}"
        yield from layout.unfused(name, array, config)
        if inner.startswith("pooler.") and name.startswith("heads."):
            yield f"{prefix}.{inner}", array


def _load_weights(model: TaskModel, folder: Path, native: bool) -> str:
    """Fills the model, and returns a digest of the weights. Only the pooler may be missing."""
    files = [*weight_files(folder), *([folder / HEAD_FILE] if (folder / HEAD_FILE).exists() else [])]
    targets, digests = unique_weights(model), {}

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        yield from ((name, np.zeros(x.shape, np.float32)) for name, x in targets.items() if name.startswith(POOLER))
        for name, array in _own_arrays(model, files, native):
            digests[name] = sample_digest(array)
            yield name, array

    unused = fill(targets, arrays(), folder)
    if misplaced := [name for name in unused if (".layer." in name or "layers." in name) and "rotary_emb" not in name]:
        raise UserError(
            f"{folder} holds {misplaced[0]}, for which its config.json has no place. Use files that belong together."
        )
    return hashlib.sha256(b"".join(digests.get(name, b"") for name in sorted(targets))).hexdigest()[:16]


def load(
    folder: Path, config: dict[str, Any], name: str, *, dtype: str, pretrained: bool, **overrides: Any
) -> TaskModel:
    """The model with the heads that its folder has. A sentence-transformers model gets its own pooling as one."""
    from paddlenlp.transformers.model_utils import no_init_weights

    if not is_encoder(config) and config["model_type"] not in CONVERTIBLE:
        raise UserError(
            f"{folder} holds a {config['model_type']!r} model with a task's head. Those are read for "
            f"{', '.join([*ENCODERS, *CONVERTIBLE])}."
        )
    specs, active = heads_in(config, folder)
    with suppress(UserError):  # which matters only to the embedding task, and is raised there
        if not specs and (pooling := own_pooling(folder)):
            specs = {active: HeadSpec.usual(config, "embedding", pooling=pooling)}
    settings = {**config, **overrides, "dtype": dtype, "task_head": None}
    with default_dtype(dtype), no_init_weights(pretrained):
        if is_encoder(config):
            model = TaskModel(encoders.construct_encoder(settings, folder))
        else:
            cls = model_class(settings, folder)
            settings |= {"fuse_attention_qkv": False, "fuse_attention_ffn": False}
            with paddle.LazyGuard() if pretrained else nullcontext():
                whole = construct(cls, cls.config_class(**settings))
            model = as_task_model(whole, keep_lm_head=any(spec.kind == "yes_no" for spec in specs.values()))
    with_heads(model, specs, active)
    model.base_digest = _load_weights(model, folder, not config.get("task_head")) if pretrained else None
    model.base_name = recorded_name(name, folder)
    model.eval()
    return model


def _head_settings(model: TaskModel) -> dict[str, Any]:
    if not model.heads:
        return {}
    spec = model.head.spec
    settings: dict[str, Any] = {"task_head": describe_heads({model.active_head: spec}, model.active_head)}
    if spec.kind in (*PROBLEM_TYPES, "tagging"):
        names = spec.labels or ("LABEL_0",)
        settings |= {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
        settings["problem_type"] = PROBLEM_TYPES.get(spec.kind)
    return settings


def _backbone_settings(model: TaskModel, folder: Path) -> dict[str, Any]:
    config = model.config
    if not model.causal:
        return {key: getattr(config, key) for key in ("model_type", *encoders.SHAPING)}
    export.check_expressible(config.to_dict())
    # transformers finds a row's last token by the pad id, and `export` has written the tokenizer by now.
    pad = TextTokenizer.from_folder(folder).pad_id if (folder / "tokenizer.json").exists() else config.pad_token_id
    tokens = {"bos_token_id": config.bos_token_id, "eos_token_id": config.eos_token_id, "pad_token_id": pad}
    tied = config.tie_word_embeddings if model.lm_head is None else "lm_head.weight" not in unique_weights(model)
    return export.causal_config(config, tied) | tokens


def write_transformers(model: TaskModel, folder: Path) -> None:
    """The backbone and the active head. A head that transformers has no class for goes in a file of its own."""
    weights, architecture, prefix, arrays = unique_weights(model), class_name(model), backbone_prefix(model), {}
    needless = [] if architecture.endswith("ForCausalLM") else ["lm_head."]
    needless += [] if model.causal or (not prefix and model.backbone.pooler.is_trained) else [POOLER]
    for name, (theirs, transposed) in torch_places(model).items():
        if not name.startswith(tuple(needless)):
            inside, array = name.startswith(model.base_model_prefix) or "pooler." in theirs, to_array(weights[name])
            arrays[prefix + theirs if inside else theirs] = array.T if transposed else array
    write_weights(folder / MODEL_FILES[0], arrays, "pt")
    if native_layers(model) is None:
        own = f"heads.{model.active_head}."
        write_weights(folder / HEAD_FILE, {name: to_array(x) for name, x in weights.items() if name.startswith(own)})
        notice(f"transformers has no class for this head, so it loads the backbone. The head is {HEAD_FILE}.")
    if model.heads and model.head.spec.kind == "embedding":
        write_pooling(folder, model.head.spec.pooling, model.config.hidden_size)
    settings = {"architectures": [architecture], **_backbone_settings(model, folder), **_head_settings(model)}
    write_json(folder / "config.json", settings)
