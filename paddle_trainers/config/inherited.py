"""What becomes of each key of PaddleNLP's TrainingArguments, and of the other keys of its run_finetune.py.

PaddleNLP declares their defaults and types. A key of TrainingArguments is honoured unless a list here has it.
"""

from paddle_trainers.config.checks import above, at_least, must_be, one_of, share_below, valid_seed
from paddle_trainers.config.keys import Effect, Key

_STRATEGIES = ("no", "steps", "epoch")

# The honoured keys that have a check or an effect.
INHERITED_KEYS = (
    Key("evaluation_strategy", check=one_of(_STRATEGIES)),
    Key("save_strategy", check=one_of(_STRATEGIES)),
    Key("logging_strategy", check=one_of(_STRATEGIES)),
    Key("fp16_opt_level", check=one_of(("O0", "O1", "O2"))),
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
# Refused unless the run is handed to PaddleNLP's own parallel code.
PADDLENLP_ONLY = (
    "amp_master_grad",
    "save_sharded_model",
    "load_sharded_model",
    "sequence_parallel",
    "refined_recompute",
    "fuse_sequence_parallel_allreduce",
    "sharding_parallel_config",
    "data_parallel_config",
    "save_on_each_node",
    "use_async_save",
    "ordered_save_group_size",
    "force_reshard_pp",
    "offload_optim",
    "ignore_load_lr_and_optim",
    "ignore_save_lr_and_optim",
    "save_sharding_stage1_model_include_freeze_params",
)
# Refused, but at their defaults.
REFUSED = (
    "do_export",
    "bf16_full_eval",
    "fp16_full_eval",
    "sep_parallel_degree",
    "context_parallel_degree",
    "past_index",
    "expert_parallel_degree",
    "expert_tensor_parallel_degree",
    "use_expert_parallel",
    "enable_auto_parallel",
    "auto_parallel_resume_form_hybrid_parallel",
    "ignore_data_skip",
    "skip_data_intervals",
    "flatten_param_grads",
    "to_static",
    "ckpt_quant_stage",
    "pdc_download_ckpt",
    "count_trained_tokens",
    "metrics_output_path",
)

# Switches of run_finetune.py. What they ask for always happens, or cannot change the result.
SCRIPT_KEYS_WITHOUT_EFFECT = ("save_generation_output", "flash_mask", "fuse_attention_qkv", "fuse_attention_ffn")
# Its methods that we do not offer. They are accepted while they are off.
SCRIPT_KEYS_NOT_OFFERED = ("pissa", "vera", "lokr", "prefix_tuning", "reft", "use_mora")


def model_parallel_mode(args: object) -> str | None:
    """The setting that splits the model itself over ranks, which hands the run to PaddleNLP's own code."""
    for name in ("tensor_parallel_degree", "pipeline_parallel_degree"):
        degree = getattr(args, name, 1)
        if degree > 1:
            return f"{name}={degree}"
    sharding = getattr(args, "sharding", "")
    if isinstance(sharding, list):  # it is text as the user gives it, and a list once PaddleNLP has read it
        sharding = " ".join(option.value for option in sharding)
    if "stage2" in str(sharding) or "stage3" in str(sharding):
        return f"sharding={sharding}"
    return None
