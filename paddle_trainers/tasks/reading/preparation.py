"""What the datasets of all tasks record of their making."""

from paddle_trainers.config.finetune import FinetuneSettings, row_keys
from paddle_trainers.data.build import Preparation
from paddle_trainers.data.labelled.dataset import TaskDataset
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer


def preparation_for(split: str, settings: FinetuneSettings, tokenizer: TextTokenizer) -> Preparation:
    return Preparation(settings.task, split, {name: getattr(settings, name) for name in row_keys()}, tokenizer)


def preparation_of(dataset: object) -> Preparation | None:
    """None for a dataset of the user's own making."""
    return dataset.preparation if isinstance(dataset, TokenDataset | TaskDataset) else None
