"""A small Llama job that needs no download: a config, a word-level tokenizer and generated rows."""

import json
import random
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from paddle_trainers.bench.gate.job_name import BUILTIN_MODEL
from paddle_trainers.bench.launch.finetune_command import finetune_command
from paddle_trainers.storage import write_json, write_text

_SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_WORDS = [f"w{number}" for number in range(2048 - len(_SPECIAL_TOKENS))]
_NUM_ROWS = 256
_MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(_SPECIAL_TOKENS) + len(_WORDS),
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
    model = folder.absolute() / BUILTIN_MODEL
    write_json(model / "config.json", _MODEL_CONFIG)
    write_text(model / "tokenizer.json", _build_tokenizer().to_str())
    write_json(model / "tokenizer_config.json", _SPECIAL_TOKENS)

    data = folder.absolute() / "data"
    write_text(data / "train.json", "".join(json.dumps(row) + "\n" for row in _generate_rows()))

    config = {
        "model_name_or_path": str(model),
        "dataset_name_or_path": str(data),
        "output_dir": str(folder.absolute() / "output"),
        **_SETTINGS,
    }
    write_json(folder / "job.json", config)
    return folder / "job.json"


@contextmanager
def builtin_config() -> Iterator[Path]:
    """The job, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="paddle-trainers-job-") as folder:
        yield write_builtin_job(Path(folder))


@contextmanager
def command_or_builtin(command: str | None) -> Iterator[str]:
    """The user's shell command or, with none, the built-in job's."""
    if command:
        yield command
        return
    with builtin_config() as config:
        yield shlex.join(finetune_command(config, {}))


def _build_tokenizer() -> Tokenizer:
    special_tokens = list(_SPECIAL_TOKENS.values())
    vocabulary = {word: number for number, word in enumerate(special_tokens + _WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=_SPECIAL_TOKENS["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer


def _generate_rows() -> list[dict[str, str]]:
    """Rows of uneven length, so that padding shows, with Zipf's word frequencies, so that the loss falls.

    Of Python's generator only `random()` is promised to give the same numbers in every version.
    """
    generator = random.Random(0)

    def word() -> str:
        rank = int(len(_WORDS) ** generator.random())
        return _WORDS[rank - 1]

    def text(shortest: int, longest: int) -> str:
        length = shortest + int(generator.random() ** 2 * (longest - shortest))
        return " ".join(word() for _ in range(length))

    return [{"src": text(12, 96), "tgt": text(8, 48)} for _ in range(_NUM_ROWS)]
