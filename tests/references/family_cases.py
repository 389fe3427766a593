"""A tiny model of each family of decoders: the inputs of record_families.py, which the tests use again.

families.json has each one's config and the shapes of its weights, as transformers made them. The values come from a
seed, and no norm or bias has its default.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests import tiny

RECORD = Path(__file__).with_name("families.json")
_TOKENS = {"vocab_size": 258, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
_SIZES = {
    **_TOKENS,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
_QWEN_WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_GEMMA = {**_SIZES, "head_dim": 12, "query_pre_attn_scalar": 5, "sliding_window": 7}

# The arguments of transformers' AutoConfig.for_model.
CASES = {
    "llama": {**_SIZES, "model_type": "llama"},
    "llama_with_biases": {
        **_SIZES,
        "model_type": "llama",
        "head_dim": 6,
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu",
        "rope_parameters": {**_YARN, "beta_fast": 4, "beta_slow": 0.5, "mscale": 2.0, "mscale_all_dim": 1.0},
    },
    "llama3_with_head_dim": {
        **_SIZES,
        "model_type": "llama",
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {**_SIZES, "model_type": "mistral", "sliding_window": None},
    "mistral_with_window": {**_SIZES, "model_type": "mistral", "sliding_window": 11, "head_dim": 10},
    "qwen2": {**_SIZES, "model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2_with_yarn": {**_SIZES, "model_type": "qwen2", **_QWEN_WINDOWS, "rope_parameters": _YARN},
    "qwen3": {**_SIZES, "model_type": "qwen3", **_QWEN_WINDOWS, "head_dim": 16, "tie_word_embeddings": True},
    "gemma2": {**_GEMMA, "model_type": "gemma2", "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3": {
        **_GEMMA,
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "sliding_window_pattern": 2,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        },
    },
    "phi3": {**_SIZES, "model_type": "phi3", "sliding_window": 13, "original_max_position_embeddings": 256},
    "phi4_mini": {
        **_SIZES,
        "model_type": "phi3",
        "tie_word_embeddings": True,
        "original_max_position_embeddings": 24,  # which some rows exceed, and one text passes as it is generated
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.2, 1.5],
            "long_factor": [2.0, 5.0, 9.0],
        },
    },
    "smollm3": {
        **_SIZES,
        "model_type": "smollm3",
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 8,
    },
    "granite": {
        **_SIZES,
        "model_type": "granite",
        "attention_bias": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.6,
        "residual_multiplier": 0.4,
        "logits_scaling": 0.7,
    },
    "olmo2": {**_SIZES, "model_type": "olmo2"},
    "ernie4_5": {**_SIZES, "model_type": "ernie4_5", "head_dim": 12, "use_bias": True},
    "gpt2": {
        **_TOKENS,
        "model_type": "gpt2",
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 256,
        "layer_norm_epsilon": 1e-3,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
}
ROWS = tiny.token_rows([70, 3, 31])
PROMPTS = [[(5 * i * i + 7) % 256 + 2 for i in range(length)] for length in (19, 2, 40)]
NEW_TOKENS = 10
HEADS = {"single_label": ("a", "b", "c"), "tagging": ("a", "b"), "span": ()}


def seeded(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape)


def random_weight(name, shape):
    is_gain = len(shape) == 1 and name.endswith("weight")
    return (0.2 * seeded(name, shape) + is_gain).astype("float32")


def gradient_summary(name, gradient):
    """Its norm, and its product with a seeded direction."""
    gradient = np.asarray(gradient, "float64")
    return [np.linalg.norm(gradient), (gradient * seeded(f"direction of {name}", gradient.shape)).sum()]


def write_folder(folder, config, shapes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: random_weight(name, shape) for name, shape in shapes.items()}
    save_file(weights, str(folder / "model.safetensors"), metadata={"format": "pt"})
    tiny.write_tokenizer(folder)
    return folder


def recorded():
    return json.loads(RECORD.read_text())


def write_model(folder, case, **changes):
    """The folder that transformers saved for this case, with a tokenizer."""
    record = recorded()[case]
    return write_folder(Path(folder), {**record["config"], **changes}, record["shapes"])


def train_and_export(base, root):
    """Writes root/full, root/merged and root/adapter, each after two steps."""
    from paddle_trainers.cli.main import main
    from tests import runs

    job = {"model_name_or_path": base, "dataset_name_or_path": tiny.write_data(root / "data"), "do_train": True}
    job |= {"max_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "threads": 1, "report_to": "none"}
    full = runs.finetune(job, output_dir=root / "full-run")
    lora = runs.finetune(job, output_dir=root / "lora-run", lora=True)
    assert main(["export", str(full), "--to", str(root / "full")]) == 0
    assert main(["export", str(lora), "--to", str(root / "merged")]) == 0
    assert main(["export", str(lora), "--to", str(root / "adapter"), "--adapter"]) == 0


def export_with_head(base, kind, folder):
    from paddle_trainers import add_head, load_model
    from paddle_trainers.checkpoint.export import write_transformers

    model = add_head(load_model(base), kind, HEADS[kind])
    folder.mkdir(parents=True)
    write_transformers(model, folder)
    return model
