"""A tokenizer with one token a byte, so that tests can state token rows as text."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer

TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}:{{ m.content }}<|close|>;{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"
)


def byte_tokenizer(template: str | None = None, bos: bool = False) -> TextTokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|open|>", "<|close|>"])
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    return TextTokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>"}, template)


def write_rows(path: Path, rows: list) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def prepared(path, tokenizer=None, splits=("train",), seed=0, generation=False, **keys):
    settings = DataSettings(dataset_name_or_path=str(path), **keys)
    return prepare(settings, tokenizer or byte_tokenizer(), splits, seed=seed, generation=generation)


def marked(dataset, index: int, tokenizer: TextTokenizer) -> str:
    """A row as text with its trained tokens in brackets, made from what the trainer gets. The last token of a row is
    in it only if it is trained."""
    item = dataset[index]
    inputs, labels = item["input_ids"].tolist(), item["labels"].tolist()
    assert all(label in (-100, token) for label, token in zip(labels[:-1], inputs[1:], strict=True))
    text = tokenizer.decode(inputs[:1], True)
    for token, label in zip([*inputs[1:], -100], labels, strict=True):
        text += tokenizer.decode([token], True) if label == -100 else f"[{tokenizer.decode([label], True)}]"
    return text.replace("][", "")


def turns(*contents: str, system: str | None = None) -> list[dict]:
    rounds = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return ([{"role": "system", "content": system}] if system else []) + rounds
