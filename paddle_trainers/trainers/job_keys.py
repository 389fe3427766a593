"""What a trainer makes of the keys that `finetune` acts on as it builds a model.

A trainer is given its model. Where such a key is not yet true of that, the trainer makes it so, refuses it, or
names it in a notice where a program may have its own use for the key.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainerCallback, TrainingArguments

from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.callbacks.uploader import UploaderCallback
from paddle_trainers.config.adapter_types import AdapterConfig, LoraConfig
from paddle_trainers.config.finetune import row_keys
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.config.task_names import PREFERENCE_TASKS
from paddle_trainers.console import notice
from paddle_trainers.data.batching.mixing import StoredRows
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.frozen.layers import quantization_of
from paddle_trainers.models.hub import at_revision, model_folder
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.tasks.reading.preparation import preparation_of
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.lora import check_own_lora, has_lora, with_lora
from paddle_trainers.trainers.reader import DataReader
from paddle_trainers.trainers.tokenizers import origin_of
from paddle_trainers.trainers.tokens import AddedTokens

_OR_FINETUNE = "or use finetune(...), which builds the model from the keys"


def is_left_to_trainer(args: TrainingArguments) -> bool:
    """Whether the arguments have such keys, and no job has acted on them."""
    return isinstance(args, FinetuneArguments) and not args.are_applied


def check_model(model: paddle.nn.Layer, args: FinetuneArguments, task: str) -> None:
    """Refuses or names the keys that only a model's making can follow. It changes nothing."""
    if args.dry_run:
        raise UserError("A trainer has no dry_run. Remove it, or run the command: paddle-trainers finetune --dry_run.")
    if task and args.is_set("task") and args.task != task:
        notice(f"task={args.task} has no effect on this trainer, which is for {task}. finetune(...) chooses one by it.")
    _check_quantization(model, args)
    _name_other_model(model, args)


def check_training(model: paddle.nn.Layer, args: FinetuneArguments, callbacks: Sequence[TrainerCallback]) -> None:
    """As training begins, since a program may score another model with the same arguments, or add a callback."""
    if not args.continue_training and getattr(model, "base_digest", None):
        raise UserError(
            "continue_training=False asks for random weights, and the model has loaded ones. Use "
            f"load_model(name, pretrained=False), {_OR_FINETUNE}."
        )
    _check_adapters(model, args)
    if args.upload_to and not any(isinstance(callback, UploaderCallback) for callback in callbacks):
        notice(
            "This trainer uploads nothing, whatever upload_to says. Use finetune(...), or add "
            "UploaderCallback(args.upload_to, args.output_dir, checkpoints=args.upload_checkpoints)."
        )


def _check_quantization(model: paddle.nn.Layer, args: FinetuneArguments) -> None:
    held = quantization_of(model)
    if not args.describes(held):
        raise UserError(
            f"weight_quantize_algo asks for {args.quantization() or 'no quantization'}, and the model has "
            f"{held or 'none'}. Use load_model(name, quantization=...), {_OR_FINETUNE}."
        )


def _check_adapters(model: paddle.nn.Layer, args: FinetuneArguments) -> None:
    wanted = args.adapter_config()
    if wanted is None:
        return
    if not any(config == wanted and args.adapter_name in (None, name) for name, config in _adapter_configs(model)):
        keys = [name for name in ("adapter", "adapter_name", "adapter_options", "fuse_adapters") if args.is_set(name)]
        raise UserError(
            f"The model has no adapter that fits {' and '.join(keys)}. Call add_adapter or add_fusion with the same "
            f"values, and then train_adapter; {_OR_FINETUNE}."
        )


def _adapter_configs(model: paddle.nn.Layer) -> list[tuple[str, AdapterConfig]]:
    adapters = adapters_of(model)
    return [] if adapters is None else [(name, module.config) for name, module in adapters.items()]


def _name_other_model(model: paddle.nn.Layer, args: FinetuneArguments) -> None:
    """A program may name its model's base, and pass a checkpoint of that, so this is no error."""
    origin = origin_of(model)
    name = args.model_name_or_path or (args.revision and getattr(model, "base_name", None))
    if not (origin and name):
        return
    with suppress(UserError):
        base = at_revision(model.base_name, model.base_revision)
        named, *own = (
            model_folder(each, weights=False).resolve() for each in (at_revision(name, args.revision), origin, base)
        )
        if named in own:
            return
    keys = " and ".join(key for key in ("model_name_or_path", "revision") if args.is_set(key))
    notice(f"The trainer has the model from {origin}, whatever {keys} may say. Only finetune(...) loads one by name.")


def apply_to_model(reader: DataReader, args: FinetuneArguments, *, has_optimizer: bool) -> None:
    """Once the rows are read, since those may fail, and may need the new tokens."""
    model = reader.model
    if isinstance(model, TaskModel):
        _check_head(reader, args)
    if args.use_flash_attention:
        _use_flash_attention(model)
    tokens = _new_tokens(reader, args)
    if has_lora(model) or any(isinstance(config, LoraConfig) for _, config in _adapter_configs(model)):
        _check_existing_lora(model, args, tokens)
    elif args.lora or tokens.new:
        _refuse_new_weights("lora" if args.lora else "additional_special_tokens", reader, has_optimizer=has_optimizer)
        with_lora(model, args, tokens)
        model.added_token_ids = tokens.added
        model.lora_path = args.lora_path
        model.has_provisional_lora = args.lora and not (args.lora_path or tokens.added)


def _check_head(reader: DataReader, args: FinetuneArguments) -> None:
    head = reader.model.head.spec
    held: dict[str, object] = {
        "problem_type": head.kind,
        "head_depth": head.depth,
        "pooling": head.pooling,
        "reranker_head": "yes_no" if head.kind == "yes_no" else "score",
    }
    wrong = [name for name, value in held.items() if getattr(args, name) not in (None, value)]
    ids = [reader.text_tokenizer.encode(text, special_tokens=False) for text in args.yes_no_tokens or ()]
    if ids and ids != [[token] for token in head.tokens]:
        wrong.append("yes_no_tokens")
    for name in wrong:
        raise UserError(
            f"{name}={getattr(args, name)!r} is not true of the model's head. Give add_head the same, {_OR_FINETUNE}."
        )


def record_pair_template(model: paddle.nn.Layer, dataset: object) -> None:
    """A head is saved with the way in which its rows join two texts."""
    preparation = preparation_of(dataset)
    template = preparation and preparation.keys["pair_template"]
    if template and isinstance(model, TaskModel):
        model.head.spec = replace(model.head.spec, pair_template=str(template))
        model.use_head(model.active_head)


def _use_flash_attention(model: paddle.nn.Layer) -> None:
    if not family_of_model(model).is_decoder or not hasattr(model, "config"):
        raise UserError("use_flash_attention is for causal language models, and this is none. Remove it.")
    model.config.use_flash_attention = True


def _new_tokens(reader: DataReader, args: FinetuneArguments) -> AddedTokens:
    """The ids of `additional_special_tokens`, of which the `new` ones have no row of their own in the model yet."""
    if not args.additional_special_tokens:
        return AddedTokens()
    tokens = reader.added
    if not tokens.added:
        ids = [None]
        if reader.given_tokenizer is not None:
            ids = [reader.text_tokenizer.backend.token_to_id(text) for text in args.additional_special_tokens]
        if None in ids:
            notice("The rows are already tokenised, so the trainer does not apply additional_special_tokens.")
            return AddedTokens()
        tokens = AddedTokens(sorted(cast(list[int], ids)))
    lacking = [index for index in tokens.added if index in tokens.new or index >= reader.model.config.vocab_size]
    earlier = getattr(reader.model, "added_token_ids", ())  # by another trainer
    return AddedTokens(tokens.added, [index for index in lacking if index not in earlier])


def _check_existing_lora(model: paddle.nn.Layer, args: FinetuneArguments, tokens: AddedTokens) -> None:
    if tokens.new:
        raise UserError(
            "The model already has LoRA, so additional_special_tokens come too late. Give them to add_lora, and its "
            f"tokenizer to the trainer; {_OR_FINETUNE}."
        )
    check_own_lora(model, args)
    if not args.lora_path or args.lora_path == getattr(model, "lora_path", None) or hasattr(model, "lora_config"):
        return
    if getattr(model, "loaded_from", None) != model_folder(args.lora_path).resolve():
        notice("lora_path has no effect, since the model already has LoRA. Pass one without, or use finetune(...).")


def _refuse_new_weights(key: str, reader: DataReader, *, has_optimizer: bool) -> None:
    mode = model_parallel_mode(reader.args)
    if not reader.task or mode:
        raise UserError(f"{key} does not run with {mode or 'this trainer'}. Remove it.")
    if has_optimizer:
        raise UserError(
            f"{key} makes new weights, which the optimizer that was passed in would not train. Call add_lora before "
            f"making that, {_OR_FINETUNE}."
        )


def name_idle_data_keys(args: FinetuneArguments, datasets: Iterable[object], task: str) -> None:
    """A program may read these keys to tokenise its own rows, so they are no error."""
    given = [dataset for dataset in datasets if dataset is not None]
    made_with = [preparation.keys for preparation in map(preparation_of, given) if preparation]
    if not made_with and all(isinstance(dataset, StoredRows) for dataset in given):  # a federated client's
        return
    asked = {name: getattr(args, name) for name in row_keys() if args.is_set(name)}
    idle = [name for name, value in asked.items() if not any(keys[name] == value for keys in made_with)]
    if args.pad_to_max_length and not made_with:
        idle = [name for name in idle if name != "max_length"]
    if idle:
        notice(
            f"The rows are already tokenised, so the trainer does not apply {', '.join(idle)}. It does to a path or to "
            "rows of text, as finetune(...) and load_data do."
        )
    if args.dataset_name_or_path:
        notice("A trainer reads train_dataset and eval_dataset. Only finetune(...) reads dataset_name_or_path.")
    for name in ("pad_to_max_length", "pad_to_multiple_of"):
        if args.is_set(name) and task in ("", *PREFERENCE_TASKS):
            notice(f"{name} has no effect on this trainer, which pads a batch at most to its longest row.")
