"""A client's rows as batches for its own task, for masked-LM and for denoising. Imports no Paddle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, Collator, TokenRow, padded
from paddle_trainers.data.batching.sequences import TaskCollator
from paddle_trainers.federated.self_supervised import InputAndLabels, add_noise, framed_text, mask_tokens
from paddle_trainers.federated.vocabulary import Vocabulary

NUMBER = "number"  # a row's place in its dataset, which pairs it with a synthetic row


class IndexedRows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> TokenRow: ...


@dataclass
class Numbered:
    """A dataset whose rows know their place."""

    dataset: IndexedRows

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self.dataset[index], NUMBER: index}


@dataclass
class ATCCollator:
    """For mlm, a label stands at its own token. For denoise and seq2seq, the labels are the decoder's target."""

    task: str
    vocabulary: Vocabulary

    def __call__(self, rows: Sequence[TokenRow]) -> dict[str, np.ndarray]:
        pad_id = self.vocabulary.tokenizer.pad_id
        if self.task in ("classification", "span_qa"):
            batch = TaskCollator(pad_id)(rows)
        else:
            examples = self._inputs_and_labels(rows)
            batch = Collator(pad_id)([{"input_ids": example.input_ids} for example in examples])
            batch["labels"] = padded([example.labels for example in examples], IGNORE_INDEX)
        if NUMBER in rows[0]:
            batch[NUMBER] = np.array([row[NUMBER] for row in rows])
        return batch

    def _inputs_and_labels(self, rows: Sequence[TokenRow]) -> list[InputAndLabels]:
        if self.task == "seq2seq":
            return [InputAndLabels(row["input_ids"], self._target(np.asarray(row["labels"]))) for row in rows]
        texts = [framed_text(row["input_ids"], self.vocabulary) for row in rows]
        if self.task == "mlm":
            return mask_tokens(texts, self.vocabulary)
        return add_noise(texts, self.vocabulary)

    def _target(self, labels: np.ndarray) -> np.ndarray:
        """The tokenizer's [CLS] goes, and its closing [SEP] becomes the end token."""
        if labels[0] == IGNORE_INDEX:
            return labels
        is_text = self.vocabulary.is_text[labels]
        was_cut = is_text[-1]
        if was_cut:
            return labels[is_text]
        return np.append(labels[is_text], self.vocabulary.end)
