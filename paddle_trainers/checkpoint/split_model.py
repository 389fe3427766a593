"""What PaddleNLP's tensor and pipeline parallel models need in order to take our weights and our batches."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.checkpoint.loading import model_class
from paddle_trainers.data.batching.batches import as_array
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models import layout
from paddle_trainers.models.config import CONVERTIBLE, read_model_config
from paddle_trainers.models.hub import model_folder
from paddle_trainers.models.tensors import fill
from paddle_trainers.models.weights import is_torch_layout, read_weights, weight_files

_FROM_ARGUMENTS = (
    *("tensor_parallel_degree", "tensor_parallel_rank", "pipeline_parallel_degree", "sequence_parallel"),
    *("fuse_sequence_parallel_allreduce", "recompute", "refined_recompute", "use_flash_attention"),
)


def _whole_weights(folder: Path, settings: Mapping[str, Any], tied: bool) -> Iterator[tuple[str, np.ndarray]]:
    files, kind = weight_files(folder), settings["model_type"]
    from_torch = is_torch_layout(files)
    if from_torch and kind not in CONVERTIBLE:
        raise UserError(f"{folder} holds Hugging Face weights of a {kind!r} model. Use a folder saved by PaddleNLP.")
    for stored in read_weights(files):
        name, array = layout.from_torch(*stored, kind, tied) if from_torch else stored
        yield from layout.unfused(name, array, settings) if kind in CONVERTIBLE else [(name, array)]
        if tied and name.endswith("embed_tokens.weight"):  # a pipeline's last stage has its own copy
            yield "lm_head.weight", array


def load_part(args: Any, dtype: str) -> Any:
    """This rank's layers and slices of the model, cut by PaddleNLP's rules, with every weight accounted for.

    PaddleNLP's own loader does not slice Hugging Face weights, and leaves a pipeline's layers random on them.
    """
    from paddlenlp.transformers.model_utils import dtype_guard

    folder = model_folder(args.model_name_or_path, weights=args.continue_training)
    settings = read_model_config(folder)
    if settings["model_type"] in CONVERTIBLE:
        settings.update(fuse_attention_qkv=False, fuse_attention_ffn=False)
    cls = model_class(settings, folder, "Pipe" if args.pipeline_parallel_degree > 1 else "")
    options = {name: getattr(args, name) for name in _FROM_ARGUMENTS}
    # Evaluation needs each token's whole row of logits.
    options |= {"dtype": dtype, "tensor_parallel_output": False, "seq_length": args.max_length}
    config = cls.config_class(**{**settings, **options})
    with dtype_guard(dtype):
        model = cls(config)
    if args.continue_training:
        mine, cuts = model.state_dict(), {}
        if config.tensor_parallel_degree > 1:
            cuts = cls.get_tensor_parallel_convert_actions(config, list(mine), ignore_error=True)
        arrays = ((name, x) for name, x in _whole_weights(folder, settings, config.tie_word_embeddings) if name in mine)
        fill(mine, ((name, cuts[name](x) if name in cuts else x) for name, x in arrays), folder)
    return model


def pipeline_evaluation(trainer: Any, inputs: Mapping[str, Any]) -> tuple[Any, dict[str, paddle.Tensor]]:
    """The wrapped model, and the batch with rows repeated up to the one size that a pipeline takes."""
    if trainer.model_wrapped is trainer.model:  # nothing has been trained
        trainer.model_wrapped = paddle.distributed.fleet.distributed_model(trainer.model)
    rows = np.arange(trainer.args.per_device_eval_batch_size) % len(inputs["input_ids"])
    return trainer.model_wrapped, trainer.model_inputs({name: as_array(x)[rows] for name, x in inputs.items()})
