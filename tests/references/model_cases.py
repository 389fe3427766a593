"""The inputs of record_models.py, which the tests use again."""

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# Changes to the tiny model's config, in the keys of transformers 4 and 5.
TINY = {
    "tied": {},
    "untied": {"tie_word_embeddings": False},
    "theta_5": {
        "rope_theta": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
        "dtype": "bfloat16",
    },
    "llama3_4": {"rope_scaling": LLAMA3, "head_dim": 12, "torch_dtype": "bfloat16"},
    "llama3_5": {"rope_theta": None, "rope_parameters": {**LLAMA3, "rope_theta": 500.0}},
    "linear_4": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "qwen2": {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]},
    "qwen2_untied": {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": False},
    "mistral": {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "tie_word_embeddings": False},
}
TINY_IDS = [(7 * i * i + 3) % 258 for i in range(40)]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M"
REAL_ROWS = 6
REAL_NEW_TOKENS = 24
REAL_GPT2 = "openai-community/gpt2"
REAL_GPT2_TEXTS = ["The Mill is a pub by the river, and it serves", "In 1969, two men walked on the Moon. The first"]


def train_and_export_real_gpt2(root):
    """Writes root/full after one step, with the dropout of its config."""
    from paddle_trainers.cli.main import main
    from tests import runs, tiny

    job = {"model_name_or_path": REAL_GPT2, "dataset_name_or_path": tiny.write_data(root / "data"), "do_train": True}
    job |= {"max_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 1e-4, "adam_epsilon": 1e-3}
    run = runs.finetune(job, output_dir=root / "run", save_strategy="no", report_to="none")
    assert main(["export", str(run), "--to", str(root / "full")]) == 0
    return root / "full"
