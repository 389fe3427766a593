"""Beam search, by the rules of `transformers` with early_stopping=False. A prompt's search ends by itself."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.generation.decoders import Decoder, Prompts
from paddle_trainers.generation.scores import Candidates, scores_of
from paddle_trainers.generation.search import Search


def _candidate_count(search: Search) -> int:
    """So many that a full set of beams goes on even if each may stop."""
    return max(2, 1 + len(search.stop_ids)) * search.num_beams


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

    def step(self, candidates: Candidates) -> None:
        """Extends the beams by a token, from a row of candidates for each. Leaves no beam if the search is over."""
        num_beams = self.search.num_beams
        length = len(self.beams[0].tokens) + 1
        divisor = length**self.search.length_penalty
        beams: list[_Beam] = []
        for rank, (log_prob, parent, token) in enumerate(self._best(candidates)):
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

    def _best(self, candidates: Candidates) -> list[tuple[float, int, int]]:
        """Of all beams, as (log-probability, beam, token)."""
        count = _candidate_count(self.search)
        found = []
        for number, (beam, tokens, log_probs) in enumerate(zip(self.beams, *candidates, strict=True)):
            forced = self.search.forced_token(beam.tokens, self.token_limit)
            if forced is not None:
                found.append((beam.log_prob, number, forced))
                continue
            pairs = zip((log_probs + np.float32(beam.log_prob)).tolist(), tokens.tolist(), strict=True)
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
        banned = [search.banned_tokens(prompt.prompt, beam.tokens) for prompt in active for beam in prompt.beams]
        candidates = scores_of(logits, banned).candidates(_candidate_count(search))
        parent_rows = []
        tokens = []
        first_row = 0
        for prompt in active:
            rows = slice(first_row, first_row + len(prompt.beams))
            prompt.step(Candidates(candidates.tokens[rows], candidates.log_probs[rows]))
            for beam in prompt.beams:
                parent_rows.append(first_row + beam.parent)
                tokens.append(beam.tokens[-1])
            first_row = rows.stop
        active = [prompt for prompt in active if prompt.beams]
        if not active:
            return [prompt.finished[0].tokens for prompt in all_prompts]
        logits = decoder.advance(np.array(parent_rows), np.array(tokens))
