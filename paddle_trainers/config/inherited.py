"""What becomes of each key of PaddleNLP's TrainingArguments."""

from typing import Any

# The result is the same at any value. Every key that is in none of these three lists is honoured.
HARMLESS = (
    *("eval_accumulation_steps", "log_on_each_node", "output_signal_dir", "ddp_find_unused_parameters"),
    *("lazy_data_processing", "distributed_dataloader", "pad_token_id", "pdc_download_timeout", "local_rank"),
    *("split_inputs_sequence_dim", "sharding_parallel_mesh_dimension", "expert_max_capacity", "expert_min_capacity"),
    *("unified_checkpoint", "unified_checkpoint_config", "tensor_parallel_config", "pipeline_parallel_config"),
    *("sequence_parallel_config", "skip_profile_timer", "skip_memory_metrics"),
)
# Refused unless the run is handed to PaddleNLP's own parallel code.
PADDLENLP_ONLY = (
    *("amp_master_grad", "save_sharded_model", "load_sharded_model", "sequence_parallel", "refined_recompute"),
    *("fuse_sequence_parallel_allreduce", "sharding_parallel_config", "data_parallel_config", "save_on_each_node"),
    *("use_async_save", "ordered_save_group_size", "force_reshard_pp", "offload_optim", "ignore_load_lr_and_optim"),
    *("ignore_save_lr_and_optim", "save_sharding_stage1_model_include_freeze_params"),
)
REFUSED = (
    *("do_export", "bf16_full_eval", "fp16_full_eval", "sep_parallel_degree", "context_parallel_degree", "past_index"),
    *("expert_parallel_degree", "expert_tensor_parallel_degree", "use_expert_parallel", "enable_auto_parallel"),
    *("auto_parallel_resume_form_hybrid_parallel", "ignore_data_skip", "skip_data_intervals"),
    *("flatten_param_grads", "to_static", "ckpt_quant_stage", "pdc_download_ckpt", "count_trained_tokens"),
    "metrics_output_path",
)


def _text(value: Any) -> str:
    """`sharding` is text as the user gives it, and a list once PaddleNLP has read it."""
    return " ".join(item.value for item in value) if isinstance(value, list) else str(value)


def model_parallel_mode(args: Any) -> str | None:
    """The setting that splits the model itself over ranks, which hands the run to PaddleNLP's own code."""
    for name in ("tensor_parallel_degree", "pipeline_parallel_degree"):
        if getattr(args, name) > 1:
            return f"{name}={getattr(args, name)}"
    sharding = _text(args.sharding)
    return f"sharding={sharding}" if "stage2" in sharding or "stage3" in sharding else None
