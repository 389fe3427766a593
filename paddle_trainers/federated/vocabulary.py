"""The model's tokenizer, and the tokens that the self-supervised tasks and the decoder need. Imports no Paddle."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import read_model_config
from paddle_trainers.models.hub import model_folder


@dataclass
class Vocabulary:
    """BERT's first three unused slots begin a text, end it, and part its sentences."""

    codec: TextTokenizer
    config: dict[str, Any]
    begin: int
    end: int
    separator: int
    mask: int

    @classmethod
    def of(cls, name_or_path: str) -> "Vocabulary":
        config = read_model_config(folder := model_folder(name_or_path, weights=False))
        if config["model_type"] != "bert":
            raise UserError(
                f"Federated training needs a BERT, and {name_or_path} is a {config['model_type']!r} model. Choose one "
                "such as google/bert_uncased_L-2_H-128_A-2."
            )
        codec = TextTokenizer.from_folder(folder)
        tokens, roles = codec.backend.get_vocab(), codec.special_tokens
        unused = sorted(number for token, number in tokens.items() if re.fullmatch(r"\[unused\d+\]", token))
        if len(unused) < 3 or not {"mask_token", "sep_token", "pad_token"} <= roles.keys():
            raise UserError(
                f"The tokenizer of {name_or_path} needs a mask, a separator and a pad token, and three slots such as "
                "[unused0]. Choose a model with BERT's vocabulary."
            )
        if codec.vocab_size > config.get("vocab_size", 0):
            raise UserError(f"The tokenizer of {name_or_path} has more tokens than its model. Use files that match.")
        return cls(codec, config, unused[0], unused[1], unused[2], tokens[roles["mask_token"]])

    @property
    def positions(self) -> int:
        return self.config.get("max_position_embeddings") or 512

    def _ids(self, tokens: Any) -> list[int]:
        return [number for number in map(self.codec.backend.token_to_id, tokens) if number is not None]

    @cached_property
    def ordinary(self) -> np.ndarray:
        """For each id, whether it stands for text. That of an unknown word does."""
        special = self._ids(token for role, token in self.codec.special_tokens.items() if role != "unk_token")
        return ~np.isin(np.arange(self.codec.vocab_size), [*special, self.begin, self.end, self.separator])

    @cached_property
    def _stops(self) -> list[int]:
        return self._ids(".!?。！？")

    def sentences(self, ids: np.ndarray) -> list[np.ndarray]:
        """An input's ordinary tokens, split at special tokens and after full stops that no digit follows."""
        is_text, is_stop = self.ordinary[ids], np.isin(ids, self._stops)
        ends = np.flatnonzero(is_stop[:-1] & ~is_stop[1:]) + 1
        cuts = {int(end) for end in ends if not self.codec.backend.id_to_token(ids[end]).isdigit()}
        parts = np.split(ids, sorted(cuts | set(np.flatnonzero(~is_text))))
        return [part[self.ordinary[part]] for part in parts if self.ordinary[part].any()]

    def framed(self, sentences: list[np.ndarray]) -> np.ndarray:
        inner = [part for sentence in sentences for part in (sentence, [self.separator])][:-1]
        return np.concatenate([[self.begin], *inner, [self.end]]).astype(np.int64)

    def decode(self, ids: list[int]) -> str:
        return self.codec.decode(number for number in ids if number not in (self.begin, self.end, self.separator))
