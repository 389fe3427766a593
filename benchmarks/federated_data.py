"""The tasks of federated.py, their rows dealt to clients, and a BERT whose vocabulary is cut to those rows."""

import json
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file, save_file

from paddle_trainers import load_tokenizer
from paddle_trainers.models.hub import model_folder
from paddle_trainers.storage import write_json, write_text

MODEL = "google/bert_uncased_L-2_H-128_A-2"
CLIENTS = 3  # of each task
CLIENT_ROWS = 64
CLASSES = 24
TUNING_SHARE = 1 / 3  # of the rows that no client trains on. The rest are the reported ones
_MOST_FACTS = 4
_MOST_HELD_OUT = 450
_SPECIAL_TOKENS = ["[PAD]", "[unused0]", "[unused1]", "[unused2]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
Row = dict[str, str]


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    settings: dict[str, object]  # of its clients
    train: list[Row]
    tuning: list[Row]
    reported: list[Row]

    @property
    def score(self) -> str:
        return "rougel" if self.settings["task"] == "seq2seq" else "accuracy"

    @classmethod
    def split(cls, name: str, settings: dict[str, object], rows: list[Row]) -> "Task":
        rows = random.Random(0).sample(rows, len(rows))
        train = rows[: CLIENTS * CLIENT_ROWS]
        held_out = rows[len(train) :][:_MOST_HELD_OUT]
        cut = round(TUNING_SHARE * len(held_out))
        return cls(name, settings, train, held_out[:cut], held_out[cut:])

    def write_clients(self, folder: Path, seed: int, count: int) -> list[dict[str, object]]:
        """Deals the training rows to `count` clients. Their dev is the tuning rows, and their test the reported."""
        dealt = random.Random(seed).sample(self.train, len(self.train))
        clients = []
        for number in range(count):
            name = f"{self.name}-{number}"
            for split, rows in {"train": dealt[number::count], "dev": self.tuning, "test": self.reported}.items():
                write_text(folder / name / f"{split}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
            clients.append({"name": name, "dataset_name_or_path": str(folder / name), **self.settings})
        return clients


def _json_lines(*paths: Path) -> list[Row]:
    return [json.loads(line) for path in paths for line in path.read_text("utf-8").rstrip("\n").split("\n")]


def _classification(name: str, rows: list[Row]) -> Task:
    """Of the most frequent classes, with each text once."""
    rows = list({row["text"]: row for row in rows}.values())
    labels = [label for label, _ in Counter(row["label"] for row in rows).most_common(CLASSES)]
    settings = {"task": "classification", "labels": labels, "per_device_train_batch_size": 16}
    return Task.split(name, settings, [row for row in rows if row["label"] in labels])


def _questions_by_article(folder: Path) -> list[Row]:
    rows = []
    for path in (folder / "train.json", folder / "dev.json"):
        for article in json.loads(path.read_text("utf-8"))["data"]:
            for paragraph in article["paragraphs"]:
                rows += [{"text": entry["question"], "label": article["title"]} for entry in paragraph["qas"]]
    return rows


def _descriptions(folder: Path) -> Task:
    """The short rows of E2E, with each input once."""
    rows = {row["src"]: row for row in _json_lines(folder / "train.jsonl") if row["src"].count("[") <= _MOST_FACTS}
    settings = {"task": "seq2seq", "per_device_train_batch_size": 8, "tgt_length": 32, "num_beams": 1}
    return Task.split("e2e", settings, list(rows.values()))


def read_tasks(data: Path) -> list[Task]:
    return [
        _classification("intents", _json_lines(data / "banking77/train.jsonl", data / "banking77/dev.jsonl")),
        _classification("topics", _questions_by_article(data / "xquad_en")),
        _descriptions(data / "e2e"),
    ]


def write_small_model(tasks: list[Task], folder: Path) -> None:
    """The model without the tokens that no row has. The rows tokenise as before, and a step costs a fraction."""
    source = model_folder(MODEL)
    tokens = (source / "vocab.txt").read_text("utf-8").rstrip("\n").split("\n")
    tokenizer = load_tokenizer(MODEL)
    used = {tokens.index(token) for token in _SPECIAL_TOKENS}
    for task in tasks:
        for row in (*task.train, *task.tuning, *task.reported):
            for field in row.keys() - {"label"}:
                used.update(tokenizer(row[field])["input_ids"])
    kept = sorted(used)

    weights = load_file(source / "model.safetensors")
    weights = {key: array[kept] if len(array) == len(tokens) else array for key, array in weights.items()}
    write_text(folder / "vocab.txt", "".join(f"{tokens[number]}\n" for number in kept))
    write_json(folder / "config.json", {**json.loads((source / "config.json").read_text()), "vocab_size": len(kept)})
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
