"""Chooses tokens. A row's text depends on its prompt and the settings alone, never on the rows beside it."""

from collections.abc import Collection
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

    def allowance(self, prompt: int) -> int:
        """How many tokens may follow a prompt of this length."""
        if prompt < 1 or prompt > (self.context or prompt):
            raise UserError(
                f"A prompt has {prompt} tokens, and the model takes 1 to {self.context}. Change the prompt."
            )
        return min(self.new_tokens, self.context - prompt + 1) if self.context else self.new_tokens

    def sample(self, logits: np.ndarray, random: np.random.RandomState) -> int:
        order = np.argsort(-logits, kind="stable")[: self.top_k or None]
        weights = np.exp((logits[order].astype(np.float64) - logits.max()) / self.temperature).cumsum()
        kept = weights[: np.searchsorted(weights, self.top_p * weights[-1]) + 1]
        return int(order[np.searchsorted(kept, random.uniform(0, kept[-1]))])


@paddle.no_grad()
def generate(decoder: Decoder, prompts: Prompts, search: Search) -> list[list[int]]:
    """Each prompt's new tokens, with the token that stopped it if one did."""
    allowances = [search.allowance(len(prompt)) for prompt in prompts]
    randoms = [np.random.RandomState([search.seed, *prompt]) for prompt in prompts if search.top_k != 1]
    outputs: list[list[int]] = [[] for _ in prompts]
    active = np.arange(len(prompts))
    logits = decoder.start(prompts, max(allowances))
    while True:
        if randoms:
            scores = to_array(logits).astype(np.float32)
            tokens = np.array([search.sample(row, randoms[i]) for row, i in zip(scores, active, strict=True)])
        else:  # NumPy's argmax is many times faster than Paddle's on a CPU
            tokens = to_array(logits).argmax(axis=1) if logits.place.is_cpu_place() else logits.argmax(axis=1).numpy()
        for i, token in zip(active, tokens.tolist(), strict=True):
            outputs[i].append(token)
        going = np.flatnonzero(
            [outputs[i][-1] not in search.stop_ids and len(outputs[i]) < allowances[i] for i in active]
        )
        if not len(going):
            return outputs
        active, logits = active[going], decoder.advance(going, tokens[going])
