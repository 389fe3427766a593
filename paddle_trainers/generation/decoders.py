"""What a search needs of a model: the logits after a batch of prompts, and then after one more token a row."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from paddle_trainers.framework import paddle

Tensor: TypeAlias = paddle.Tensor
Prompts: TypeAlias = Sequence[Sequence[int]]
Nested = TypeVar("Nested")


class Decoder(Protocol):
    """Both calls return the logits of each row's next token."""

    def start(self, prompts: Prompts, max_new_tokens: int, num_beams: int = 1) -> Tensor:
        """One row a prompt, which may later branch into as many as `num_beams`."""

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        """Appends `tokens` to these `rows` of the last result, and drops the other rows.

        A row may be named more than once. The rows of one prompt stay together, in the prompts' order.
        """


class CausalDecoder(Decoder, Protocol):
    def resume(self, prompt: Sequence[int], kept: int, max_new_tokens: int) -> Tensor:
        """As `start` for one prompt, whose first `kept` tokens are those of the one text before, and not computed."""


def pick_rows(state: Nested, rows: np.ndarray, row_count: int) -> Nested:
    """These rows of every tensor in the nested lists and tuples of `state`. Each tensor has `row_count` rows."""
    if np.array_equal(rows, np.arange(row_count)):
        return state
    index = paddle.to_tensor(rows)
    return paddle.utils.map_structure(lambda tensor: paddle.gather(tensor, index), state)


class PrefixDecoder:
    """For one text after another, such as a growing conversation. The tokens with which the last one began are kept.

    They are compared by id, since a template may rewrite earlier turns, and an answer's text may give other tokens
    than it came from. `short_length` is that of `RereadingDecoder`. Without `resumes`, each text is computed whole.
    """

    def __init__(self, decoder: CausalDecoder, short_length: int | None, *, resumes: bool = True) -> None:
        self.decoder = decoder
        self.short_length = short_length
        self.resumes = resumes
        self.cached: list[int] = []
        self.kept = 0  # of the latest prompt's tokens

    def start(self, prompts: Prompts, max_new_tokens: int, num_beams: int = 1) -> Tensor:
        (prompt,) = prompts
        assert num_beams == 1, "beams leave more than one text in the cache"
        self.kept = self._reusable(prompt)
        self.cached = []  # in case the pass is interrupted
        if self.kept:
            logits = self.decoder.resume(prompt, self.kept, max_new_tokens)
        else:
            logits = self.decoder.start(prompts, max_new_tokens)
        self.cached = list(prompt)
        return logits

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        logits = self.decoder.advance(rows, tokens)
        self.cached += tokens.tolist()
        return logits

    def _reusable(self, prompt: Sequence[int]) -> int:
        """The last token is always computed, for its logits."""
        short = self.short_length
        has_other_keys = short is not None and (len(self.cached) > short) != (len(prompt) > short)
        if has_other_keys or not self.resumes:
            return 0
        most = min(len(self.cached), len(prompt) - 1)
        return next((place for place in range(most) if self.cached[place] != prompt[place]), most)


class RereadingDecoder:
    """For LongRoPE, where every key of a text changes as that grows past `short_length` tokens.

    At that step the rows so far become the prompts of a new start.
    """

    def __init__(self, decoder: Decoder, short_length: int) -> None:
        self.decoder = decoder
        self.short_length = short_length

    def start(self, prompts: Prompts, max_new_tokens: int, num_beams: int = 1) -> Tensor:
        self.texts = [list(prompt) for prompt in prompts]
        self.tokens_left = max_new_tokens
        self.num_beams = num_beams
        return self.decoder.start(prompts, max_new_tokens, num_beams)

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        self.texts = [[*self.texts[row], token] for row, token in zip(rows.tolist(), tokens.tolist(), strict=True)]
        self.tokens_left -= 1
        if any(len(text) == self.short_length + 1 for text in self.texts):
            return self.decoder.start(self.texts, self.tokens_left, self.num_beams)
        return self.decoder.advance(rows, tokens)


class LockstepDecoder:
    """For a causal model whose every pass exchanges weights with other ranks, so that all must make as many passes.

    `any_rank` tells whether any rank has passed it True. Call `finish` after the search.
    """

    def __init__(self, decoder: Decoder, any_rank: Callable[[bool], bool]) -> None:
        self.decoder = decoder
        self.any_rank = any_rank

    def start(self, prompts: Prompts, max_new_tokens: int, num_beams: int = 1) -> Tensor:
        return self.decoder.start(prompts, max_new_tokens, num_beams)

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        self.any_rank(True)
        return self.decoder.advance(rows, tokens)

    @paddle.no_grad()
    def finish(self) -> None:
        """Makes a pass on one idle token for each that another rank still makes."""
        while self.any_rank(False):
            self.decoder.start([[0]], 1)  # this rank's rows may have filled the context
