"""Each variant of LoRA on a tiny model: the inputs of record_lora.py, which the tests use again.

lora.json has the config and the shapes of each adapter that peft made. The values come from a seed.
"""

import json
from pathlib import Path

from safetensors.numpy import save_file

from tests import tiny
from tests.references import family_cases

RECORD = Path(__file__).with_name("lora.json")
UNTIED = "llama"
TIED = "qwen2"
TABLES = ["embed_tokens", "lm_head"]
GROWN_SIZE = 260

# A case of family_cases.py, and the arguments of peft's LoraConfig. With "grown", the tables first get two more rows.
FROM_PEFT = {
    "dora": ("llama_with_biases", {"use_dora": True, "target_modules": "all-linear"}),
    "patterns": (
        UNTIED,
        {
            "target_modules": ["q_proj", "v_proj", "up_proj"],
            "rank_pattern": {r"layers\.1\.self_attn\.v_proj": 5, "v_proj": 3},
            "alpha_pattern": {"up_proj": 7},
            "use_rslora": True,
        },
    ),
    "tables": (UNTIED, {"target_modules": TABLES}),
    "tied tables": (TIED, {"target_modules": [*TABLES, "k_proj"]}),
    "tied head": (TIED, {"target_modules": ["lm_head"]}),
    "dora on tables": (UNTIED, {"target_modules": TABLES, "use_dora": True}),
    "scaled tables": ("gemma2", {"target_modules": TABLES}),
    "saved modules": (UNTIED, {"modules_to_save": [*TABLES, "norm", "down_proj"]}),
    "saved tied tables": (TIED, {"modules_to_save": TABLES}),
    "saved tied head": (TIED, {"modules_to_save": ["lm_head"]}),
    "saved and kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "rows": (UNTIED, {"trainable_token_indices": {"embed_tokens": [12, 7], "lm_head": [40, 9, 3]}}),
    "rows of the embedding": (UNTIED, {"trainable_token_indices": [12, 7]}),
    "tied rows": (TIED, {"trainable_token_indices": [12, 7]}),
    "grown tied rows": (TIED, {"grown": True, "trainable_token_indices": [258, 259]}),
    "grown saved tied head": (TIED, {"grown": True, "modules_to_save": ["lm_head"]}),
    "grown saved tables": (UNTIED, {"grown": True, "modules_to_save": TABLES}),
    "grown with lora": (TIED, {"grown": True, "target_modules": TABLES}),
    "phi3": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"], "use_dora": True}),
    "gpt2": (
        "gpt2",
        {
            "target_modules": ["c_attn", "c_proj", "wte"],
            "rank_pattern": {"mlp.c_proj": 3},
            "modules_to_save": ["ln_f", "c_fc"],
            "use_dora": True,
            "fan_in_fan_out": True,
        },
    ),
}

_NEW_TOKENS = {"additional_special_tokens": ["river", "pub"]}  # words of the tiny data
# A case of family_cases.py, and the keys of a run of ours.
TO_PEFT = {
    "dora and patterns": (
        "llama_with_biases",
        {"use_dora": True, "rank_pattern": "v_proj=3", "alpha_pattern": "up_proj=5", "modules_to_save": ["norm"]},
    ),
    "tied tables": (TIED, {"lora_target_modules": [*TABLES, "all-linear"], "use_dora": True}),
    "saved tied tables": (TIED, {"modules_to_save": ["lm_head"]}),
    "new tokens": (UNTIED, _NEW_TOKENS),
    "new tied tokens": ("gemma2", _NEW_TOKENS),
    "new tokens, lora on the tied head": (TIED, {**_NEW_TOKENS, "lora_target_modules": ["lm_head"]}),
    "new tokens, lora on the tied embedding": (TIED, {**_NEW_TOKENS, "lora_target_modules": ["embed_tokens"]}),
    "new tokens, saved head": (UNTIED, {**_NEW_TOKENS, "modules_to_save": ["lm_head"]}),
    "phi3": ("phi3", {"lora_target_modules": ["qkv_proj"], "use_dora": True}),
    "gpt2": ("gpt2", {**_NEW_TOKENS, "lora_target_modules": ["c_attn"], "modules_to_save": ["ln_1", "c_fc"]}),
}


def rows(vocab_size):
    """With every token whose row a case trains, as an input and as a target."""
    tokens = [5, 12, 7, 40, vocab_size - 1, 9, 3, vocab_size - 2, 12, 77]
    return [*tiny.token_rows([20, 3]), {"input_ids": tokens[:-1], "labels": tokens[1:]}]


def recorded():
    return json.loads(RECORD.read_text())


def write_adapter(folder, base, record):
    """The folder that peft saved. A frozen table in it has the values of the base model's, which `sources` names."""
    folder.mkdir(parents=True)
    config = {**record["config"], "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    arrays = {
        name: family_cases.random_weight(record["sources"].get(name, name), shape)
        for name, shape in record["shapes"].items()
    }
    save_file(arrays, str(folder / "adapter_model.safetensors"), metadata={"format": "pt"})
    return folder


def train(case, root):
    """Two steps of a case of TO_PEFT. Returns the run."""
    from tests import runs

    family_case, settings = TO_PEFT[case]
    job = {
        "model_name_or_path": family_cases.write_model(root / "base", family_case),
        "dataset_name_or_path": tiny.write_data(root / "data"),
        "output_dir": root / "run",
    }
    job |= {"do_train": True, "max_steps": 2, "learning_rate": 0.05, "adam_epsilon": 1e-3, "lora": True}
    return runs.finetune(job, **settings, lora_rank=2, threads=1, report_to="none")


def export(run, root):
    """Writes root/merged and root/adapter. Returns what peft needs to read the adapter, apart from the values."""
    from paddle_trainers.cli.main import main
    from tests import runs

    assert main(["export", str(run), "--to", str(root / "merged")]) == 0
    assert main(["export", str(run), "--to", str(root / "adapter"), "--adapter"]) == 0
    config = json.loads((root / "adapter" / "adapter_config.json").read_text())
    shapes = {name: list(array.shape) for name, array in runs.weights(root / "adapter").items()}
    return {"config": {**config, "base_model_name_or_path": None}, "shapes": shapes}
