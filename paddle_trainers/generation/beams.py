"""Beam search, by the rules of `transformers` with early_stopping=False. A prompt's search ends by itself."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.generation.decoders import Decoder, Prompts
from paddle_trainers.generation.search import Search, host_scores
from paddle_trainers.kernels.dispatch import kernels_for

_COLUMNS = 512


def likeliest(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores, best first, and of equal ones the lowest first.

    Folded into columns, the scores have `count` column maxima that reach some floor. The few that reach it are sorted.
    """
    floor = -np.inf
    width = max(_COLUMNS, count)
    if len(scores) >= width:
        column_maxima = scores[: len(scores) // width * width].reshape(-1, width).max(axis=0)
        floor = np.partition(column_maxima, -count)[-count]
    kept = np.flatnonzero(~(scores < floor))  # which keeps NaN
    return kept[np.argsort(-scores[kept], kind="stable")[:count]]


def _log_sum_exp(logits: paddle.Tensor) -> np.ndarray:
    """Of each row: the first class's logit plus its loss, for which there is a fused op."""
    first = logits[:, 0].astype("float32").numpy()
    labels = paddle.zeros([logits.shape[0]], "int64")
    return first + kernels_for(logits.dtype).cross_entropy(logits.clone(), labels, 0.0, None).nll.numpy()


class _Beam(NamedTuple):
    tokens: list[int]
    log_prob: float
    parent: int = 0  # which of the prompt's beams of the step before this one continues


class _Hypothesis(NamedTuple):
    """A finished text."""

    tokens: list[int]
    score: float


class _PromptBeams:
    """One prompt's open beams, and its best finished texts."""

    def __init__(self, prompt: Sequence[int], search: Search) -> None:
        self.prompt = prompt
        self.search = search
        self.token_limit = search.token_limit(len(prompt))
        self.beams = [_Beam([], 0.0)]
        self.finished: list[_Hypothesis] = []

    def step(self, scores: np.ndarray, log_sum_exp: np.ndarray) -> None:
        """Extends the beams by a token, from a row of logits for each. Leaves no beam if the search is over."""
        num_beams = self.search.num_beams
        length = len(self.beams[0].tokens) + 1
        divisor = length**self.search.length_penalty
        beams: list[_Beam] = []
        for rank, (log_prob, parent, token) in enumerate(self._candidates(scores, log_sum_exp)):
            tokens = [*self.beams[parent].tokens, token]
            ends = token in self.search.stop_ids or length >= self.token_limit
            if ends and rank < num_beams:
                self.finished.append(_Hypothesis(tokens, log_prob / divisor))
            elif not ends and len(beams) < num_beams:
                beams.append(_Beam(tokens, log_prob, parent))
        self.finished = sorted(self.finished, key=lambda hypothesis: -hypothesis.score)[:num_beams]
        is_full = len(self.finished) == num_beams
        cannot_improve = is_full and beams and beams[0].log_prob / divisor <= self.finished[-1].score
        self.beams = [] if cannot_improve else beams

    def _candidates(self, scores: np.ndarray, log_sum_exp: np.ndarray) -> list[tuple[float, int, int]]:
        """The best (log-probability, beam, token): so many that a full set of beams goes on even if each may stop."""
        count = max(2, 1 + len(self.search.stop_ids)) * self.search.num_beams
        found = []
        for number, (row, beam) in enumerate(zip(scores, self.beams, strict=True)):
            forced = self.search.apply_rules(row, self.prompt, beam.tokens, self.token_limit)
            tokens = row.argmax(keepdims=True) if forced else likeliest(row, count)
            log_probs = row[tokens] - (0 if forced else log_sum_exp[number]) + np.float32(beam.log_prob)
            pairs = zip(log_probs.tolist(), tokens.tolist(), strict=True)
            found += [(log_prob, number, token) for log_prob, token in pairs]
        found.sort(key=lambda candidate: -candidate[0])
        allowed = [candidate for candidate in found[:count] if candidate[0] != -np.inf]
        return allowed or found[:1]


@paddle.no_grad()
def beam_search(decoder: Decoder, prompts: Prompts, search: Search) -> list[list[int]]:
    """Each prompt's best new tokens by log-probability / length ** length_penalty, with the token that stopped them."""
    all_prompts = [_PromptBeams(prompt, search) for prompt in prompts]
    active = all_prompts
    logits = decoder.start(prompts, max(prompt.token_limit for prompt in all_prompts), search.num_beams)
    while True:
        log_sum_exp = _log_sum_exp(logits)
        scores = host_scores(logits)
        parent_rows = []
        tokens = []
        first_row = 0
        for prompt in active:
            rows = slice(first_row, first_row + len(prompt.beams))
            prompt.step(scores[rows], log_sum_exp[rows])
            for beam in prompt.beams:
                parent_rows.append(first_row + beam.parent)
                tokens.append(beam.tokens[-1])
            first_row = rows.stop
        active = [prompt for prompt in active if prompt.beams]
        if not active:
            return [prompt.finished[0].tokens for prompt in all_prompts]
        logits = decoder.advance(np.array(parent_rows), np.array(tokens))
