"""Chooses tokens. A row's text depends on its prompt and the settings alone, never on the rows beside it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.generation.decoders import Decoder, Prompts
from paddle_trainers.models.tensors import to_array


@dataclass(frozen=True)
class Search:
    """Greedy with `top_k` 1. Otherwise samples from the `top_k` likeliest (0: all), cut to probability `top_p`."""

    max_new_tokens: int
    stop_ids: Collection[int]
    context_length: int | None = None  # the most positions that the model takes
    top_k: int = 1
    top_p: float = 1.0
    temperature: float = 1.0
    seed: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    start_id: int | None = None  # what an encoder-decoder's text follows; any other model's follows the prompt
    forced_first_id: int | None = None
    forced_last_id: int | None = None  # of a text that reaches its `token_limit`

    @classmethod
    def from_settings(
        cls,
        settings: GenerationSettings,
        stop_ids: Collection[int],
        *,
        context_length: int | None,
        seed: int = 0,
        start_id: int | None = None,
    ) -> "Search":
        return cls(
            max_new_tokens=settings.tgt_length,
            stop_ids=stop_ids,
            context_length=context_length,
            top_k=settings.top_k,
            top_p=settings.top_p,
            temperature=settings.temperature,
            seed=seed,
            num_beams=settings.num_beams,
            length_penalty=settings.length_penalty,
            min_new_tokens=settings.min_new_tokens,
            no_repeat_ngram_size=settings.no_repeat_ngram_size,
            start_id=start_id,
        )

    def token_limit(self, prompt_length: int) -> int:
        """How many tokens may follow a prompt of this length."""
        context = self.context_length
        if prompt_length < 1 or (context and prompt_length > context):
            raise UserError(
                f"A prompt has {prompt_length} tokens, and the model takes 1 to {context}. Change the prompt."
            )
        if not context:
            return self.max_new_tokens
        positions_used = prompt_length if self.start_id is None else 1
        return min(self.max_new_tokens, context - positions_used + 1)  # the last token needs no position

    @property
    def has_rules(self) -> bool:
        forces = self.forced_first_id is not None or self.forced_last_id is not None
        return forces or bool(self.min_new_tokens or self.no_repeat_ngram_size)

    def apply_rules(self, scores: np.ndarray, prompt: Sequence[int], generated: list[int], token_limit: int) -> bool:
        """Sets the scores of the tokens that may not come next to minus infinity. True if a token is forced."""
        forced = self.forced_last_id if len(generated) + 1 == token_limit else None
        if forced is None and not generated:
            forced = self.forced_first_id
        if forced is not None:
            scores[:] = -np.inf
            scores[forced] = 0
            return True
        if len(generated) < self.min_new_tokens:
            scores[list(self.stop_ids)] = -np.inf
        if self.no_repeat_ngram_size:
            before = prompt if self.start_id is None else [self.start_id]
            scores[_repeating_tokens(np.array([*before, *generated]), self.no_repeat_ngram_size)] = -np.inf
        return False

    def sample(self, logits: np.ndarray, random: np.random.RandomState) -> int:
        order = np.argsort(-logits, kind="stable")[: self.top_k or None]
        cumulative = np.exp((logits[order].astype(np.float64) - logits.max()) / self.temperature).cumsum()
        nucleus = cumulative[: np.searchsorted(cumulative, self.top_p * cumulative[-1]) + 1]
        return int(order[np.searchsorted(nucleus, random.uniform(0, nucleus[-1]))])


def _repeating_tokens(text: np.ndarray, size: int) -> np.ndarray:
    """The next tokens that would end an n-gram of this size that the text already has."""
    if len(text) < size:
        return text[:0]
    ngrams = np.lib.stride_tricks.sliding_window_view(text, size)
    ending = text[len(text) - size + 1 :]
    begins_with_ending = (ngrams[:, :-1] == ending).all(axis=1)
    return ngrams[begins_with_ending, -1]


def host_scores(logits: paddle.Tensor) -> np.ndarray:
    """The logits as float32 values that may be overwritten."""
    return np.require(to_array(logits), np.float32, "W")


@paddle.no_grad()
def generate(decoder: Decoder, prompts: Prompts, search: Search) -> list[list[int]]:
    """Greedy search or sampling. Each prompt's new tokens, with the token that stopped it if one did."""
    limits = [search.token_limit(len(prompt)) for prompt in prompts]
    is_sampling = search.top_k != 1
    randoms = [np.random.RandomState([search.seed, *prompt]) for prompt in prompts] if is_sampling else []
    outputs: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))  # each row's prompt

    def choose_tokens(logits: paddle.Tensor) -> np.ndarray:
        # On a CPU, NumPy's argmax is many times faster than Paddle's.
        if not (is_sampling or search.has_rules or logits.place.is_cpu_place()):
            return logits.argmax(axis=1).numpy()
        scores = host_scores(logits)
        for row, number in zip(scores, active, strict=True):
            search.apply_rules(row, prompts[number], outputs[number], limits[number])
        if not is_sampling:
            return scores.argmax(axis=1)
        return np.array([search.sample(row, randoms[number]) for row, number in zip(scores, active, strict=True)])

    logits = decoder.start(prompts, max(limits))
    while True:
        tokens = choose_tokens(logits)
        unfinished = []
        for row, (number, token) in enumerate(zip(active, tokens.tolist(), strict=True)):
            outputs[number].append(token)
            if token not in search.stop_ids and len(outputs[number]) < limits[number]:
                unfinished.append(row)
        if not unfinished:
            return outputs
        active = [active[row] for row in unfinished]
        logits = decoder.advance(np.array(unfinished), tokens[unfinished])
