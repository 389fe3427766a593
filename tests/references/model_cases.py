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
