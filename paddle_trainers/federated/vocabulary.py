"""The model's tokenizer, and the tokens that the self-supervised tasks and the decoder need. Imports no Paddle."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import read_model_config
from paddle_trainers.models.hub import model_folder

_FULL_STOPS = ".!?。！？"
_NEEDED_ROLES = {"mask_token", "sep_token", "pad_token"}


class Vocabulary:
    """A BERT's tokenizer and config. Make one with `Vocabulary.of`.

    BERT's first three `[unused]` tokens begin a text, end it, and separate its sentences.
    """

    def __init__(
        self, codec: TextTokenizer, config: dict[str, Any], begin: int, end: int, separator: int, mask: int
    ) -> None:
        self.tokenizer = codec
        self.config = config
        self.begin = begin
        self.end = end
        self.separator = separator
        self.mask = mask

    @classmethod
    def of(cls, name_or_path: str) -> "Vocabulary":
        folder = model_folder(name_or_path, weights=False)
        config = read_model_config(folder)
        if config["model_type"] != "bert":
            raise UserError(
                f"Federated training needs a BERT, and {name_or_path} is a {config['model_type']!r} model. Choose one "
                "such as google/bert_uncased_L-2_H-128_A-2."
            )
        tokenizer = TextTokenizer.from_folder(folder)
        token_ids = tokenizer.backend.get_vocab()
        unused = sorted(token_id for token, token_id in token_ids.items() if re.fullmatch(r"\[unused\d+\]", token))
        if len(unused) < 3 or not _NEEDED_ROLES.issubset(tokenizer.special_tokens):
            raise UserError(
                f"The tokenizer of {name_or_path} needs a mask, a separator and a pad token, and three tokens such as "
                "[unused0]. Choose a model with BERT's vocabulary."
            )
        if tokenizer.vocab_size > config.get("vocab_size", 0):
            raise UserError(f"The tokenizer of {name_or_path} has more tokens than its model. Use files that match.")
        mask = token_ids[tokenizer.special_tokens["mask_token"]]
        return cls(tokenizer, config, begin=unused[0], end=unused[1], separator=unused[2], mask=mask)

    @property
    def codec(self) -> TextTokenizer:
        """The name of `tokenizer` in release 0.1.0."""
        return self.tokenizer

    @property
    def positions(self) -> int:
        """The most tokens that the model takes."""
        return self.config.get("max_position_embeddings") or 512

    def _known_ids(self, tokens: Iterable[str]) -> list[int]:
        ids = map(self.tokenizer.backend.token_to_id, tokens)
        return [token_id for token_id in ids if token_id is not None]

    @cached_property
    def is_text(self) -> np.ndarray:
        """For each id, whether it stands for text. That of an unknown word does."""
        special_tokens = [token for role, token in self.tokenizer.special_tokens.items() if role != "unk_token"]
        special_ids = [*self._known_ids(special_tokens), self.begin, self.end, self.separator]
        return ~np.isin(np.arange(self.tokenizer.vocab_size), special_ids)

    @cached_property
    def _full_stop_ids(self) -> list[int]:
        return self._known_ids(_FULL_STOPS)

    def sentences(self, ids: np.ndarray) -> list[np.ndarray]:
        """An input's text tokens, split at special tokens and after full stops that no digit follows."""
        cuts = set(np.flatnonzero(~self.is_text[ids]))
        is_stop = np.isin(ids, self._full_stop_ids)
        after_stops = np.flatnonzero(is_stop[:-1] & ~is_stop[1:]) + 1
        for position in after_stops:
            if not self.tokenizer.backend.id_to_token(ids[position]).isdigit():
                cuts.add(position)
        sentences = [part[self.is_text[part]] for part in np.split(ids, sorted(cuts))]
        return [sentence for sentence in sentences if len(sentence)]

    def framed(self, sentences: Sequence[np.ndarray]) -> np.ndarray:
        """The begin token, the sentences with a separator between each two, and the end token."""
        parts = [np.array([self.begin])]
        for number, sentence in enumerate(sentences):
            if number:
                parts.append(np.array([self.separator]))
            parts.append(sentence)
        parts.append(np.array([self.end]))
        return np.concatenate(parts).astype(np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        frame = (self.begin, self.end, self.separator)
        return self.tokenizer.decode([token_id for token_id in ids if token_id not in frame])
