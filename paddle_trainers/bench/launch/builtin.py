"""A small Llama job that needs no download: a config, a word-level tokenizer and generated rows."""

import json
import random
from pathlib import Path

from paddle_trainers.storage import write_json, write_text

_SPECIAL = ("<unk>", "<s>", "</s>")
_WORDS = [f"w{number}" for number in range(2048 - len(_SPECIAL))]
_ROWS = 256
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(_SPECIAL) + len(_WORDS),
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SETTINGS = {
    "continue_training": False,
    "do_train": True,
    "max_steps": 22,
    "per_device_train_batch_size": 8,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "src_length": 128,
    "max_length": 256,
    "seed": 42,
    "benchmark": True,
}


def write_builtin_job(folder: Path) -> Path:
    """Write the job's files under `folder`, the same bytes every time, and return the path of its config."""
    model, data = folder.absolute() / "builtin-llama", folder.absolute() / "data"
    write_json(model / "config.json", _MODEL)
    write_text(model / "tokenizer.json", _tokenizer())
    write_json(
        model / "tokenizer_config.json", dict(zip(("unk_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    )
    write_text(data / "train.json", "".join(json.dumps(row) + "\n" for row in _rows()))
    places = {"model_name_or_path": model, "dataset_name_or_path": data, "output_dir": folder.absolute() / "output"}
    write_json(folder / "job.json", {**{key: str(path) for key, path in places.items()}, **_SETTINGS})
    return folder / "job.json"


def _tokenizer() -> str:
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: number for number, word in enumerate([*_SPECIAL, *_WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=_SPECIAL[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(_SPECIAL))
    return tokenizer.to_str()


def _rows() -> list[dict[str, str]]:
    """Rows of uneven length, so that padding shows, with Zipf's word frequencies, so that the loss falls.

    Of Python's generator only `random()` is promised to give the same numbers in every version.
    """
    draw = random.Random(0).random

    def text(shortest: int, longest: int) -> str:
        length = shortest + int(draw() ** 2 * (longest - shortest))
        return " ".join(_WORDS[int(len(_WORDS) ** draw()) - 1] for _ in range(length))

    return [{"src": text(12, 96), "tgt": text(8, 48)} for _ in range(_ROWS)]
