"""Chooses tokens. A row's text depends on its prompt and the settings alone, never on the rows beside it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.generation.decoders import Decoder, Prompts
from paddle_trainers.generation.scores import Sampling, scores_of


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

    def forced_token(self, generated: list[int], token_limit: int) -> int | None:
        """The token that must come next, if there is one."""
        if len(generated) + 1 == token_limit and self.forced_last_id is not None:
            return self.forced_last_id
        return None if generated else self.forced_first_id

    def banned_tokens(self, prompt: Sequence[int], generated: list[int]) -> np.ndarray:
        """The tokens that may not come next, unless one is forced."""
        banned = list(self.stop_ids) if len(generated) < self.min_new_tokens else []
        if self.no_repeat_ngram_size:
            before = prompt if self.start_id is None else [self.start_id]
            banned += _repeating_tokens(np.array([*before, *generated]), self.no_repeat_ngram_size).tolist()
        return np.array(banned, np.int64)


def _repeating_tokens(text: np.ndarray, size: int) -> np.ndarray:
    """The next tokens that would end an n-gram of this size that the text already has."""
    if len(text) < size:
        return text[:0]
    ngrams = np.lib.stride_tricks.sliding_window_view(text, size)
    ending = text[len(text) - size + 1 :]
    begins_with_ending = (ngrams[:, :-1] == ending).all(axis=1)
    return ngrams[begins_with_ending, -1]


@paddle.no_grad()
def generate(decoder: Decoder, prompts: Prompts, search: Search) -> list[list[int]]:
    """Greedy search or sampling. Each prompt's new tokens, with the token that stopped it if one did."""
    *_, outputs = _steps(decoder, prompts, search)
    return outputs


def stream(decoder: Decoder, prompt: Sequence[int], search: Search) -> Iterator[int]:
    """As `generate` for one prompt, a token at a time."""
    steps = _steps(decoder, [prompt], search)
    while True:
        with paddle.no_grad():  # not around the yield, or it would hold in the caller's code too
            outputs = next(steps, None)
        if outputs is None:
            return
        yield outputs[0][-1]


def _steps(decoder: Decoder, prompts: Prompts, search: Search) -> Iterator[list[list[int]]]:
    """After each step, every prompt's new tokens so far."""
    limits = [search.token_limit(len(prompt)) for prompt in prompts]
    is_sampling = search.top_k != 1
    randoms = [np.random.RandomState([search.seed, *prompt]) for prompt in prompts] if is_sampling else []
    outputs: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))  # each row's prompt

    def choose_tokens(logits: paddle.Tensor) -> np.ndarray:
        scores = scores_of(logits, [search.banned_tokens(prompts[number], outputs[number]) for number in active])
        if is_sampling:
            sampling = Sampling(search.top_k, search.top_p, search.temperature)
            tokens = scores.sample(sampling, [randoms[number].random_sample() for number in active])
        else:
            tokens = scores.best()
        for row, number in enumerate(active):
            forced = search.forced_token(outputs[number], limits[number])
            if forced is not None:
                tokens[row] = forced
        return tokens

    logits = decoder.start(prompts, max(limits))
    while True:
        tokens = choose_tokens(logits)
        unfinished = []
        for row, (number, token) in enumerate(zip(active, tokens.tolist(), strict=True)):
            outputs[number].append(token)
            if token not in search.stop_ids and len(outputs[number]) < limits[number]:
                unfinished.append(row)
        yield outputs
        if not unfinished:
            return
        active = [active[row] for row in unfinished]
        logits = decoder.advance(np.array(unfinished), tokens[unfinished])
