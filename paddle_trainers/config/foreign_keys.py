"""What to write here for a key of transformers, TRL, peft, LLaMA-Factory or another script of PaddleNLP's."""

from collections.abc import Collection

# For each of our keys, its names elsewhere.
OTHER_NAMES = {
    "model_name_or_path": ("model_name", "model", "base_model"),
    "revision": ("model_revision",),
    "tokenizer_name_or_path": ("tokenizer_name",),
    "dataset_name_or_path": (
        "dataset",
        "datasets",
        "dataset_name",
        "dataset_path",
        "dataset_dir",
        "data_files",
        "train_file",
        "validation_file",
        "test_file",
        "train_dataset_path",
        "dev_dataset_path",
        "eval_dataset_path",
    ),
    "dev_fraction": ("val_size", "val_set_size", "validation_split_percentage"),
    "max_train_samples": ("max_samples",),
    "max_eval_samples": ("max_predict_samples",),
    "chat_template": ("chat_template_path", "template"),
    "max_length": (
        "max_seq_length",
        "max_seq_len",
        "model_max_length",
        "block_size",
        "cutoff_len",
        "sequence_len",
        "intokens_max_length",
        "max_query_len",
        "max_passage_len",
    ),
    "src_length": ("max_source_length", "max_prompt_length", "max_prompt_len"),
    "tgt_length": ("max_new_tokens", "max_target_length"),
    "zero_padding": ("packing", "sample_packing", "neat_packing"),
    "greedy_zero_padding": ("packing_strategy",),
    "autoregressive": ("train_on_prompt", "train_on_inputs"),
    "sortish_sampler": ("group_by_length",),
    "recompute": ("gradient_checkpointing", "gradient_checkpointing_kwargs", "activation_checkpointing"),
    "evaluation_strategy": ("eval_strategy",),
    "label_smoothing": ("label_smoothing_factor",),
    "per_device_train_batch_size": ("batch_size", "micro_batch_size", "per_gpu_train_batch_size"),
    "num_train_epochs": ("epochs", "num_epochs"),
    "learning_rate": ("lr",),
    "seed": ("data_seed",),
    "no_cuda": ("use_cpu",),
    "use_flash_attention": ("attn_implementation", "flash_attn"),
    "sharding": ("deepspeed", "fsdp", "fsdp_config"),
    "lora": ("use_peft", "use_lora", "finetuning_type"),
    "lora_rank": ("lora_r", "r", "rank"),
    "lora_target_modules": ("target_modules", "lora_target"),
    "lora_path": ("adapter_name_or_path",),
    "lora_plus_scale": ("loraplus_lr_ratio",),
    "rslora": ("use_rslora",),
    "weight_quantize_algo": ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "quantization_bit"),
    "weight_double_quant": ("use_bnb_nested_quant", "bnb_4bit_use_double_quant"),
    "max_negatives": ("group_size",),
}
_OURS = {other: name for name, others in OTHER_NAMES.items() for other in others}

_ALWAYS = "What it asks for always happens here. Remove it."
_ONLY_ANSWERS = "Only answers are trained, unless autoregressive is set. Remove it."
_PREFERENCES = "It is for training on preferences, which is not offered."
_ADVICE = {
    "assistant_only_loss": _ONLY_ANSWERS,
    "completion_only_loss": _ONLY_ANSWERS,
    "padding_free": _ALWAYS,
    "save_safetensors": _ALWAYS,
    "average_tokens_across_devices": _ALWAYS,
    "use_liger_kernel": "The fast path has fused kernels of its own. Remove it.",
    "torch_compile": "The fast path has fused kernels of its own. Remove it.",
    "torch_dtype": "Set bf16 or fp16 for half precision.",
    "dtype": "Set bf16 or fp16 for half precision.",
    "dataset_text_field": 'Write it as columns={"text": NAME}.',
    "dataset_config": "Write it as dataset_name_or_path=ORG/NAME:SUBSET.",
    "dataset_config_name": "Write it as dataset_name_or_path=ORG/NAME:SUBSET.",
    "dataset_train_split": "Name it under splits, in an entry of dataset_name_or_path.",
    "dataset_test_split": "Name it under splits, in an entry of dataset_name_or_path.",
    "interleave_probs": "Give each source of dataset_name_or_path a weight.",
    "dataset_kwargs": "The shape of the data is found from its columns. Remove it.",
    "model_init_kwargs": "A model is built from its config.json. Change it there.",
    "trust_remote_code": "No code of a model or a data set is ever run. Remove it.",
    "push_to_hub": "Nothing is sent to the Hub; upload_to copies a run to a bucket.",
    "beta": _PREFERENCES,
    "pref_loss_ratio": _PREFERENCES,
    "sft_loss_ratio": _PREFERENCES,
}


def advice_for(name: str, known: Collection[str]) -> str | None:
    """A sentence about a key that another tool has, for a command whose keys are `known`."""
    if _OURS.get(name) in known:
        return f"Here that is {_OURS[name]!r}."
    return _ADVICE.get(name)
