"""Tiny random models and toy data, written as users' files are. Imports no Paddle."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 258,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 0,
}


def write_tokenizer(folder):
    """One token a byte, after </s> (id 0, also the padding) and <s>."""
    vocabulary = {token: i for i, token in enumerate(["</s>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def random_weights(config, seed=0):
    """In the names and shapes of transformers. Large enough that attention and positions matter."""
    random = np.random.RandomState(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shared = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for number in range(config["num_hidden_layers"]):
        layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        for name, rows in {"q": hidden, "k": shared, "v": shared, "o": hidden}.items():
            layer[f"self_attn.{name}_proj.weight"] = (rows, hidden)
            if config["model_type"] == "qwen2" and name != "o":
                layer[f"self_attn.{name}_proj.bias"] = (rows,)
        for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
            layer[f"mlp.{name}_proj.weight"] = shape
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return {
        name: (random.normal(size=shape) * 0.15 + ("norm" in name)).astype("float32") for name, shape in shapes.items()
    }


def write_model(folder, seed=0, **changes):
    """A Hugging Face folder. A change to None removes that key from the config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in {**CONFIG, **changes}.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_weights(config, seed), str(folder / "model.safetensors"), metadata={"format": "pt"})
    write_tokenizer(folder)
    return folder


def text_rows(count, seed=0):
    """Prompts and targets of very different lengths."""
    random, words = np.random.RandomState(seed), ["red", "green", "blue", "tall", "old", "pub", "by", "the", "river"]

    def phrase(most):
        return " ".join(random.choice(words, random.randint(1, most)))

    return [{"src": f"{number} {phrase(7)}:", "tgt": phrase(9)} for number in range(count)]


def write_data(folder, train=11, dev=5, test=3):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate({"train": train, "dev": dev, "test": test}.items()):
        rows = text_rows(count, seed) if isinstance(count, int) else count
        (folder / f"{split}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def token_rows(targets, seed=0):
    """Rows as a user's dataset holds them, with shifted labels: one for each target length."""
    random, rows = np.random.RandomState(seed), []
    for target in targets:
        prompt = random.randint(2, 9)
        tokens = random.randint(2, CONFIG["vocab_size"], prompt + target).tolist()
        rows.append({"input_ids": tokens[:-1], "labels": [-100] * (prompt - 1) + tokens[prompt:]})
    return rows
