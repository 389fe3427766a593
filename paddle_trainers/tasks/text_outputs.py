"""Generated text as records of `src`, `output` and `tgt`, and their scores. Imports no Paddle."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.metrics import TextScores
from paddle_trainers.tasks.records import OutputRecord

if TYPE_CHECKING:
    from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase


def special_id(source: object, name: str) -> int | None:
    """The id of the "eos" or "pad" token, from a model's config, a PaddleNLP tokenizer or one of ours."""
    return getattr(source, f"{name}_token_id", getattr(source, f"{name}_id", None))


def decode(tokenizer: "PretrainedTokenizerBase | TextTokenizer", ids: Iterable[int]) -> str:
    ids = [int(token) for token in ids if token >= 0]
    if isinstance(tokenizer, TextTokenizer):
        return tokenizer.decode(ids)
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def text_record(example: Example, output: str) -> OutputRecord:
    references = {"references": example.references} if example.references else {}
    return {"src": example.src, "output": output, "tgt": example.tgt, **references}


class TextScorer:
    """ROUGE and BLEU; nothing for a split without targets."""

    def __init__(self, settings: TrainerSettings, *, has_targets: bool) -> None:
        self.scores = TextScores(settings.metric_tokenizer, settings.metric_lowercase)
        self.has_targets = has_targets

    def add(self, record: OutputRecord) -> None:
        if self.has_targets:
            self.scores.add(record["output"], record["tgt"], record.get("references"))

    def result(self) -> dict[str, float]:
        return self.scores.result() if self.has_targets else {}
