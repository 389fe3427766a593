"""Generated text as records of `src`, `output` and `tgt`, and their scores."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.metrics import TextScores
from paddle_trainers.tasks.objectives.base import Record


def decode(tokenizer: Any, ids: Iterable[int]) -> str:
    ids = [int(token) for token in ids if token >= 0]
    if isinstance(tokenizer, TextTokenizer):
        return tokenizer.decode(ids)
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def text_record(example: Example, output: str) -> Record:
    references = {"references": example.references} if example.references else {}
    return {"src": example.src, "output": output, "tgt": example.tgt, **references}


def text_file(output_dir: Path, prefix: str) -> Path:
    return output_dir / ("generated_output.json" if prefix == "eval" else f"{prefix}_output.json")


class TextScorer:
    """ROUGE and BLEU; nothing for a split without targets."""

    def __init__(self, settings: TrainerSettings, dataset: Any) -> None:
        self.scores = TextScores(settings.metric_tokenizer, settings.metric_lowercase)
        self.has_targets = getattr(dataset, "has_targets", True)

    def add(self, record: Record) -> None:
        if self.has_targets:
            self.scores.add(record["output"], record["tgt"], record.get("references"))

    def result(self) -> dict[str, float]:
        return self.scores.result() if self.has_targets else {}
