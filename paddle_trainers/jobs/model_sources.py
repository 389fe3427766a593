"""The folders that a run's model is loaded from. Imports no Paddle."""

from collections.abc import Iterator
from pathlib import Path

from paddle_trainers.checkpoint.manifest import describe_file
from paddle_trainers.checkpoint.model_folders import base_model_of
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.data.io.cache import digest
from paddle_trainers.models.hub import at_revision, model_folder


def model_sources(args: FinetuneSettings, *, weights: bool = False) -> Iterator[tuple[str, Path]]:
    """Each folder with its role. The one whose weights go on last comes first."""
    for name in args.fuse_adapters or ():
        yield "an adapter", model_folder(name, weights=weights)
    if args.lora_path:
        yield "the LoRA weights", model_folder(args.lora_path, weights=weights)
    role = "the model"
    model = args.model_name_or_path and at_revision(args.model_name_or_path, args.revision)
    while model:
        folder = model_folder(model, weights=weights)
        yield role, folder
        role = "the base model"
        model = base_model_of(folder)


def adapters_digest(args: FinetuneSettings) -> str:
    """Of the LoRA weights and adapters that the run starts from. The whole model below them has its `base_digest`."""
    *folders, _ = (folder for _, folder in model_sources(args, weights=args.continue_training))
    patterns = ("*.safetensors", "*.pdparams")
    files = [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]
    return digest([describe_file(path) for path in files])[:16] if folders else "none"
