"""What becomes of the keys that PaddleNLP's run_finetune.py has beyond its TrainingArguments and our own keys."""

from typing import NamedTuple

# With their types. Most choose kernels, recomputation or a pipeline's schedule, which the fast path does for itself.
WITHOUT_EFFECT: dict[str, object] = {
    "save_generation_output": bool,
    "flash_mask": bool,
    "fuse_attention_qkv": bool,
    "fuse_attention_ffn": bool,
    "use_fused_rms_norm": bool,
    "use_fused_rope": bool,
    "use_fused_swiglu": bool,
    "use_fused_linear": bool,
    "use_fused_dropout_add": bool,
    "use_fused_linear_cross_entropy": bool,
    "use_fused_head_and_loss_fn": bool,
    "use_sparse_head_and_loss_fn": bool,
    "use_fast_layer_norm": bool,
    "use_attn_mask_startend_row_indices": bool,
    "enable_linear_fused_grad_add": bool,
    "use_quick_lora": bool,
    "recompute_granularity": str,
    "recompute_use_reentrant": bool,
    "no_recompute_layers": list[int],
    "pp_recompute_interval": int,
    "offload_recompute_inputs": bool,
    "virtual_pp_degree": int,
    "tensor_parallel_output": bool,
    "tensor_parallel_rank": int,
    "dataset_num_proc": int,
    "dataset_batch_size": int,
    "eval_packing": bool,
}
RECOMPUTE_GRANULARITIES = ("full", "full_attn", "core_attn")

# Earlier names of keys that we have.
RENAMED = {"intokens": "zero_padding", "greedy_intokens": "greedy_zero_padding"}
# The same for run_dpo.py and run_kto.py. For pairs, max_seq_len also sets max_pair_length.
PREFERENCE_RENAMED = {
    "max_seq_len": "max_length",
    "max_prompt_len": "src_length",
    "dpo_beta": "beta",
    "dpo_loss_type": "loss_type",
    "dpo_label_smoothing": "label_smoothing",
}
# What their rslora_plus stands for.
RSLORA_PLUS = {"rslora": True, "lora_plus_scale": 4.0, "lora_alpha": 4.0}


class NotOffered(NamedTuple):
    """A key that is accepted while it is off. `settings` are those that PaddleNLP reads only when it is on."""

    reason: str
    settings: tuple[str, ...] = ()
    off_value: object = False


_OTHER_METHOD = "that method is not offered. Remove it; lora is offered"
_OTHER_QUANTIZATION = "that way to quantize is not offered. Remove it; weight_quantize_algo has nf4 and int8"
_OWN_POSITIONS = "a model keeps its own attention and positions here. Remove it, or set rope_scaling in its config.json"
_NO_AI_STUDIO = "AI Studio is not reached from here. Remove it"

NOT_OFFERED = {
    "pissa": NotOffered(_OTHER_METHOD),
    "vera": NotOffered(_OTHER_METHOD, ("vera_rank",)),
    "lokr": NotOffered(_OTHER_METHOD, ("lokr_path", "lokr_dim")),
    "prefix_tuning": NotOffered(_OTHER_METHOD, ("prefix_path", "num_prefix_tokens", "prefix_projection")),
    "reft": NotOffered(_OTHER_METHOD),
    "use_mora": NotOffered(_OTHER_METHOD),
    "lora_use_mixer": NotOffered(_OTHER_METHOD),
    "lorapro": NotOffered(_OTHER_METHOD, ("lorapro_x_mode", "lorapro_scaling_factor")),
    "nola": NotOffered(_OTHER_METHOD, ("nola_basis_num",)),
    "dislora": NotOffered(
        _OTHER_METHOD, ("dislora_rank", "dislora_dropout", "s_tsd", "ortho_lambda", "prefer_small_sigma")
    ),
    "ir_qlora": NotOffered(_OTHER_QUANTIZATION),
    "hqlora_quantize_cfg": NotOffered(_OTHER_QUANTIZATION),
    "lqlora_quantize_cfg": NotOffered(_OTHER_QUANTIZATION, ("lqlora_state_dict",)),
    "do_ptq": NotOffered(_OTHER_QUANTIZATION),
    "do_gptq": NotOffered(_OTHER_QUANTIZATION),
    "do_qat": NotOffered(_OTHER_QUANTIZATION),
    "use_ssa": NotOffered(_OWN_POSITIONS, ("ssa_group_size_ratio",)),
    "use_pose_convert": NotOffered(_OWN_POSITIONS),
    "use_long_sequence_strategies": NotOffered(_OWN_POSITIONS, ("strategy_type", "strategy_name")),
    "rope_scaling_type": NotOffered(_OWN_POSITIONS),
    "rope_scaling_factor": NotOffered(_OWN_POSITIONS, off_value=1),
    "autotuner_benchmark": NotOffered(
        "Paddle's auto-tuner does not drive this script. For the same run, set benchmark, pad_to_max_length, "
        "max_steps=5 and continue_training=false"
    ),
    "ref_model_update_steps": NotOffered(
        "the reference scores each row once and is not kept, so it cannot follow the model. Remove it; to move the "
        "reference, start another run from this one's result",
        off_value=-1,
    ),
    "task_name": NotOffered(
        "PaddleNLP's own data sets are not read. Give a subset as dataset_name_or_path=ORG/NAME:SUBSET"
    ),
    "from_aistudio": NotOffered(f"{_NO_AI_STUDIO}, and name a folder or a model on the Hugging Face Hub"),
    "save_to_aistudio": NotOffered(
        f"{_NO_AI_STUDIO}; upload_to copies a run to a bucket",
        ("aistudio_repo_id", "aistudio_repo_private", "aistudio_repo_license", "aistudio_token"),
    ),
}

# PaddleNLP passes these on only to a model whose config has them, and none of our causal language models' has.
ENCODER_DROPOUT = ("hidden_dropout_prob", "attention_probs_dropout_prob")
