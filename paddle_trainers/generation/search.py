"""Chooses tokens. A row's text depends on its prompt and the settings alone, never on the rows beside it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.generation.decoders import Decoder, Prompts
from paddle_trainers.models.tensors import to_array


@dataclass(frozen=True)
class Search:
    """Greedy with `top_k` 1. Otherwise samples from the `top_k` likeliest (0: all), cut to probability `top_p`."""

    new_tokens: int
    stop_ids: Collection[int]
    context: int | None = None  # the most positions that the model takes
    top_k: int = 1
    top_p: float = 1.0
    temperature: float = 1.0
    seed: int = 0
    beams: int = 1
    length_penalty: float = 1.0
    min_new_tokens: int = 0
    no_repeat: int = 0  # the size of the n-grams that may not occur twice
    start_id: int | None = None  # what an encoder-decoder's text follows; any other model's follows the prompt
    forced_first: int | None = None
    forced_last: int | None = None  # of a text that uses its whole allowance

    def allowance(self, prompt: int) -> int:
        """How many tokens may follow a prompt of this length."""
        if prompt < 1 or prompt > (self.context or prompt):
            raise UserError(
                f"A prompt has {prompt} tokens, and the model takes 1 to {self.context}. Change the prompt."
            )
        before = prompt if self.start_id is None else 1
        return min(self.new_tokens, self.context - before + 1) if self.context else self.new_tokens

    @property
    def has_rules(self) -> bool:
        return bool(self.min_new_tokens or self.no_repeat) or (self.forced_first, self.forced_last) != (None, None)

    def apply_rules(self, scores: np.ndarray, prompt: Sequence[int], written: list[int], allowance: int) -> bool:
        """Sets the scores of the tokens that may not come next to minus infinity. True if a token is forced."""
        forced = self.forced_last if len(written) + 1 == allowance else None
        forced = self.forced_first if forced is None and not written else forced
        if forced is not None:
            scores[:], scores[forced] = -np.inf, 0
            return True
        if len(written) < self.min_new_tokens:
            scores[list(self.stop_ids)] = -np.inf
        if self.no_repeat:
            text = np.array([*(prompt if self.start_id is None else [self.start_id]), *written])
            if len(text) >= self.no_repeat:
                grams = np.lib.stride_tricks.sliding_window_view(text, self.no_repeat)
                scores[grams[(grams[:, :-1] == text[len(grams) :]).all(axis=1), -1]] = -np.inf
        return False

    def sample(self, logits: np.ndarray, random: np.random.RandomState) -> int:
        order = np.argsort(-logits, kind="stable")[: self.top_k or None]
        weights = np.exp((logits[order].astype(np.float64) - logits.max()) / self.temperature).cumsum()
        kept = weights[: np.searchsorted(weights, self.top_p * weights[-1]) + 1]
        return int(order[np.searchsorted(kept, random.uniform(0, kept[-1]))])


def host_scores(logits: paddle.Tensor) -> np.ndarray:
    """The logits as float32 values that may be overwritten."""
    return np.require(to_array(logits), np.float32, "W")


@paddle.no_grad()
def generate(decoder: Decoder, prompts: Prompts, search: Search) -> list[list[int]]:
    """Each prompt's new tokens, with the token that stopped it if one did."""
    allowances = [search.allowance(len(prompt)) for prompt in prompts]
    randoms = [np.random.RandomState([search.seed, *prompt]) for prompt in prompts if search.top_k != 1]
    outputs: list[list[int]] = [[] for _ in prompts]
    active = np.arange(len(prompts))
    logits = decoder.start(prompts, max(allowances))
    while True:
        # NumPy's argmax is many times faster than Paddle's on a CPU.
        if randoms or search.has_rules or logits.place.is_cpu_place():
            scores = host_scores(logits)
            for row, i in zip(scores, active, strict=True):
                search.apply_rules(row, prompts[i], outputs[i], allowances[i])
            drawn = [search.sample(row, randoms[i]) for row, i in zip(scores, active, strict=True) if randoms]
            tokens = np.array(drawn) if randoms else scores.argmax(axis=1)
        else:
            tokens = logits.argmax(axis=1).numpy()
        for i, token in zip(active, tokens.tolist(), strict=True):
            outputs[i].append(token)
        going = np.flatnonzero(
            [outputs[i][-1] not in search.stop_ids and len(outputs[i]) < allowances[i] for i in active]
        )
        if not len(going):
            return outputs
        active, logits = active[going], decoder.advance(going, tokens[going])
