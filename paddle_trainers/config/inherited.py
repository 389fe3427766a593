"""What becomes of each key of PaddleNLP's TrainingArguments. script_keys.py has the other keys of its script.

PaddleNLP declares their defaults and types. A key of TrainingArguments is honoured unless a list here has it.
"""

from collections.abc import Sequence

from paddle_trainers.config.checks import above, at_least, must_be, one_of, share_below, valid_seed
from paddle_trainers.config.keys import Effect, Key

_STRATEGIES = ("no", "steps", "epoch")
_OPTIMIZERS = ("adamw", "adamw_mini", "adamw_custom", "adamw_16bit_moment")


def _check_optimizer(name: str, optimizer: object) -> None:
    """transformers has many more, nearly all of them forms of AdamW."""
    given = getattr(optimizer, "value", optimizer)
    advice = "For Adafactor, set adafactor." if given == "adafactor" else "Write adamw for any AdamW of transformers."
    one_of(_OPTIMIZERS, advice=advice)(name, given)


# The honoured keys that have a check or an effect.
INHERITED_KEYS = (
    Key("evaluation_strategy", check=one_of(_STRATEGIES)),
    Key("save_strategy", check=one_of(_STRATEGIES)),
    Key("logging_strategy", check=one_of(_STRATEGIES)),
    Key("optim", check=_check_optimizer),
    Key("fp16_opt_level", check=one_of(("O0", "O1", "O2")), effects=Effect.CHANGES_TRAINING),
    Key("bf16", effects=Effect.CHANGES_TRAINING | Effect.CHANGES_SCORES),
    Key("fp16", effects=Effect.CHANGES_TRAINING | Effect.CHANGES_SCORES),
    Key("max_evaluate_steps", effects=Effect.CHANGES_SCORES),
    Key("load_best_model_at_end", effects=Effect.CHANGES_TRAINING),
    Key("metric_for_best_model", effects=Effect.CHANGES_TRAINING),
    Key("greater_is_better", effects=Effect.CHANGES_TRAINING),
    Key("per_device_train_batch_size", check=at_least(1)),
    Key("per_device_eval_batch_size", check=at_least(1)),
    Key("gradient_accumulation_steps", check=at_least(1)),
    Key("dataloader_num_workers", check=at_least(0)),
    Key("dataloader_drop_last", effects=Effect.REFUSES_RESUME),
    Key("seed", check=valid_seed, effects=Effect.REFUSES_RESUME),
    Key("learning_rate", check=at_least(0), effects=Effect.CHANGES_TRAINING),
    Key("warmup_steps", check=at_least(0), effects=Effect.CHANGES_TRAINING),
    Key("warmup_ratio", effects=Effect.CHANGES_TRAINING),
    Key("weight_decay", check=at_least(0), effects=Effect.CHANGES_TRAINING),
    Key("amp_master_grad", effects=Effect.CHANGES_TRAINING),
    Key("max_grad_norm", check=at_least(0), effects=Effect.CHANGES_TRAINING),
    Key("adam_beta1", check=share_below(1), effects=Effect.CHANGES_TRAINING),
    Key("adam_beta2", check=share_below(1), effects=Effect.CHANGES_TRAINING),
    Key("adam_epsilon", check=above(0), effects=Effect.CHANGES_TRAINING),
    Key(
        "max_steps",
        check=must_be("at least 1, or -1 to go by num_train_epochs", lambda steps: steps != 0),
        effects=Effect.CHANGES_TRAINING,
    ),
    Key("num_train_epochs", effects=Effect.CHANGES_TRAINING),
    Key("lr_end", effects=Effect.CHANGES_TRAINING),
    Key("power", effects=Effect.CHANGES_TRAINING),
)
# Never stored or uploaded. Each with the variable of the environment that stands for it.
SECRET_KEYS = {"wandb_api_key": "WANDB_API_KEY", "wandb_http_proxy": "WANDB_HTTPS_PROXY"}
# The result is the same at any value.
HARMLESS = (
    "eval_accumulation_steps",
    "log_on_each_node",
    "output_signal_dir",
    "ddp_find_unused_parameters",
    "lazy_data_processing",
    "distributed_dataloader",
    "pad_token_id",
    "pdc_download_timeout",
    "local_rank",
    "split_inputs_sequence_dim",
    "sharding_parallel_mesh_dimension",
    "expert_max_capacity",
    "expert_min_capacity",
    "unified_checkpoint",
    "unified_checkpoint_config",
    "tensor_parallel_config",
    "pipeline_parallel_config",
    "sequence_parallel_config",
    "skip_profile_timer",
    "skip_memory_metrics",
)
# These are about PaddleNLP's checkpoint files, or give the optimizer a state that only those hold.
_PADDLENLP_CHECKPOINT_KEYS = (
    "save_sharded_model",
    "load_sharded_model",
    "sharding_parallel_config",
    "save_on_each_node",
    "use_async_save",
    "ordered_save_group_size",
    "force_reshard_pp",
    "offload_optim",
    "ignore_load_lr_and_optim",
    "ignore_save_lr_and_optim",
    "save_sharding_stage1_model_include_freeze_params",
)
# Refused unless the run is handed to Paddle's fleet.
PADDLENLP_ONLY = (
    "sequence_parallel",
    "refined_recompute",
    "fuse_sequence_parallel_allreduce",
    "data_parallel_config",
    *_PADDLENLP_CHECKPOINT_KEYS,
)
# Those of them that only tune how the fleet communicates and saves. Any other run goes on without them, and says so.
FLEET_TUNING = (
    "data_parallel_config",
    "sharding_parallel_config",
    "use_async_save",
    "ordered_save_group_size",
    "ignore_save_lr_and_optim",
)

_NO_STATIC_GRAPH = "models run as dynamic graphs only"
_SAME_PRECISION = "evaluation has the precision of training, which bf16 and fp16 set"
_OWN_SEQUENCE_SPLIT = "sequence_parallel_size splits sequences here"
_NO_EXPERTS = "no model here has experts"
_PLANNED_STEPS = "each step's rows follow from the seed and the step's number, so that a run resumes exactly"
# Refused, but at their defaults. With the reason.
REFUSED = {
    "do_export": f"{_NO_STATIC_GRAPH}; `paddle-trainers export` writes a model for transformers",
    "bf16_full_eval": _SAME_PRECISION,
    "fp16_full_eval": _SAME_PRECISION,
    "sep_parallel_degree": _OWN_SEQUENCE_SPLIT,
    "context_parallel_degree": _OWN_SEQUENCE_SPLIT,
    "past_index": "no model here carries a state from one batch to the next",
    "expert_parallel_degree": _NO_EXPERTS,
    "expert_tensor_parallel_degree": _NO_EXPERTS,
    "use_expert_parallel": _NO_EXPERTS,
    "enable_auto_parallel": "Paddle's automatic parallelism needs model classes of its own",
    "auto_parallel_resume_form_hybrid_parallel": "Paddle's automatic parallelism needs model classes of its own",
    "ignore_data_skip": _PLANNED_STEPS,
    "skip_data_intervals": _PLANNED_STEPS,
    "flatten_param_grads": "it is for NPUs",
    "to_static": _NO_STATIC_GRAPH,
    "ckpt_quant_stage": "a checkpoint keeps the optimizer's state whole, so that a run resumes exactly",
    "pdc_download_ckpt": "checkpoints are read from local folders only",
    "count_trained_tokens": "tokens are always counted, in metrics.jsonl",
    "metrics_output_path": "the log is always metrics.jsonl in output_dir",
}


def sharding_options(args: object) -> list[str]:
    """`sharding` is text as the user gives it, and a list once PaddleNLP has read it."""
    sharding = getattr(args, "sharding", "")
    return [option.value for option in sharding] if isinstance(sharding, list) else str(sharding).split()


def model_parallel_mode(args: object) -> str | None:
    """The setting that splits the model itself over ranks, which hands the run to Paddle's fleet.

    Stage 2 is ours, unless a setting asks for something that only the fleet's has.
    """
    for name in ("tensor_parallel_degree", "pipeline_parallel_degree"):
        degree = getattr(args, name, 1)
        if degree > 1:
            return f"{name}={degree}"
    options = sharding_options(args)
    sharding = f"sharding={' '.join(options)}"
    if "stage3" in options:
        return sharding
    reason = _first_set(args, PADDLENLP_ONLY) or _first_set(args, ["paddlenlp_checkpoints"])
    return f"{sharding} with {reason}" if "stage2" in options and reason else None


def has_paddlenlp_checkpoints(args: object) -> bool:
    """Whether PaddleNLP saves and loads the run, in its own files."""
    asked = _first_set(args, ["paddlenlp_checkpoints", *_PADDLENLP_CHECKPOINT_KEYS])
    is_fleets_stage2 = "stage2" in sharding_options(args)
    is_offloaded = "offload" in sharding_options(args)
    return bool(model_parallel_mode(args) and (asked or is_fleets_stage2 or is_offloaded))


def _first_set(args: object, names: Sequence[str]) -> str | None:
    return next((name for name in names if getattr(args, name, None)), None)
