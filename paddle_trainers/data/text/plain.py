"""Tokenises rows that go through no chat template, so that they get one BOS, one EOS and nothing else."""

from collections.abc import Sequence
from functools import cached_property

from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.data.tokenizer.turn_ends import without_end, without_start

# A character for private use, which no tokenizer has learnt to merge with what follows it.
_ANCHOR = "\ue000"

TokenRows = list[list[int]]


class PlainEncoder:
    """For a causal model. The caller adds EOS to texts and targets."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self.tokenizer = tokenizer

    def texts(self, texts: Sequence[str]) -> TokenRows:
        return self.prompts([self.without_eos(text) for text in texts])

    def prompts(self, prompts: Sequence[str]) -> TokenRows:
        prompts = [prompt.lstrip() if self.without_bos(prompt) != prompt else prompt for prompt in prompts]
        return [self._with_bos(ids) for ids in self._encode(prompts)]

    def targets(self, pairs: Sequence[tuple[str, str]]) -> TokenRows:
        """Each target as the continuation of its prompt, whose own tokens stay those that generation will give it."""
        prompts = [prompt for prompt, _ in pairs]
        targets = [self.without_eos(target) for _, target in pairs]
        if not self._adds_space:
            return self._encode(targets)
        joined = self._encode([prompt + target for prompt, target in zip(prompts, targets, strict=True)])
        return [
            whole[len(start) :] if whole[: len(start)] == start else self._continuation(target)
            for whole, start, target in zip(joined, self._encode(prompts), targets, strict=True)
        ]

    def without_bos(self, text: str) -> str:
        """The text less the BOS that the tokenizer gives it anyway."""
        return without_start(text, self._bos)

    def without_eos(self, text: str) -> str:
        return without_end(text, self._eos)

    def _encode(self, texts: Sequence[str]) -> TokenRows:
        return self.tokenizer.encode_many(texts, special_tokens=False)

    def _with_bos(self, ids: list[int]) -> list[int]:
        leading = self.tokenizer.leading_ids
        return ids if ids[: len(leading)] == leading else leading + ids

    def _continuation(self, text: str) -> list[int]:
        """The tokens of a text that starts nothing, and so gets no space before it."""
        anchor = self.tokenizer.encode(_ANCHOR, special_tokens=False)
        return self.tokenizer.encode(_ANCHOR + text, special_tokens=False)[len(anchor) :]

    @cached_property
    def _adds_space(self) -> bool:
        """Whether the tokenizer puts a space before each text, as SentencePiece does.

        One of whole words has no continuation, since it makes one unknown word of the anchor and what follows.
        """
        return self._continuation("a") not in ([], self.tokenizer.encode("a", special_tokens=False))

    @cached_property
    def _bos(self) -> str:
        return "".join(map(self.tokenizer.backend.id_to_token, self.tokenizer.leading_ids))

    @cached_property
    def _eos(self) -> str:
        return self.tokenizer.backend.id_to_token(self.tokenizer.eos_id)


class Seq2SeqEncoder(PlainEncoder):
    """A source and a target are texts of their own. A source gets the tokenizer's closing tokens, too."""

    def prompts(self, prompts: Sequence[str]) -> TokenRows:
        closing = self._closing_ids
        if self.tokenizer.eos_id in closing:
            prompts = [self.without_eos(prompt) for prompt in prompts]
        return [ids + closing for ids in super().prompts(prompts)]

    def targets(self, pairs: Sequence[tuple[str, str]]) -> TokenRows:
        encoded = self._encode([self.without_eos(target) for _, target in pairs])
        return [self._with_bos(ids) if ids else [] for ids in encoded]

    @cached_property
    def _closing_ids(self) -> list[int]:
        own_length = len(self.tokenizer.leading_ids) + len(self.tokenizer.encode("a", special_tokens=False))
        return self.tokenizer.encode("a")[own_length:]
