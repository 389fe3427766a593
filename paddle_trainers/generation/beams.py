"""Beam search, by the rules of `transformers` with early_stopping=False. A prompt's search ends by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
    floor, width = -np.inf, max(_COLUMNS, count)
    if len(scores) >= width:
        floor = np.partition(scores[: len(scores) // width * width].reshape(-1, width).max(axis=0), -count)[-count]
    kept = np.flatnonzero(~(scores < floor))
    return kept[np.argsort(-scores[kept], kind="stable")[:count]]


def _log_totals(logits: paddle.Tensor) -> np.ndarray:
    """Each row's log of the sum of exponentials: the first class's loss plus its logit."""
    first = logits[:, 0].astype("float32").numpy()
    labels = paddle.zeros([logits.shape[0]], "int64")
    return first + kernels_for(logits.dtype).cross_entropy(logits.clone(), labels, 0.0, None).nll.numpy()


@dataclass
class _Beams:
    """One prompt's open texts with their summed log-probabilities, and its best finished texts with their scores."""

    prompt: Sequence[int]
    allowance: int
    search: Search
    texts: list[list[int]] = field(default_factory=lambda: [[]])
    sums: list[float] = field(default_factory=lambda: [0.0])
    finished: list[tuple[float, list[int]]] = field(default_factory=list)

    def _candidates(self, scores: np.ndarray, log_totals: np.ndarray) -> list[tuple[float, int, int]]:
        """The best (sum, beam, token): so many that a full set of beams goes on even if every beam may stop."""
        count, found = max(2, 1 + len(self.search.stop_ids)) * self.search.beams, []
        for beam, (row, text) in enumerate(zip(scores, self.texts, strict=True)):
            forced = self.search.apply_rules(row, self.prompt, text, self.allowance)
            tokens = row.argmax(keepdims=True) if forced else likeliest(row, count)
            sums = row[tokens] - (0 if forced else log_totals[beam]) + np.float32(self.sums[beam])
            found += [(total, beam, token) for total, token in zip(sums.tolist(), tokens.tolist(), strict=True)]
        found.sort(key=lambda candidate: -candidate[0])
        return [candidate for candidate in found[:count] if candidate[0] != -np.inf] or found[:1]

    def step(self, scores: np.ndarray, log_totals: np.ndarray) -> list[int]:
        """Extends the texts by a token. Returns the beam that each one continues, or none if the search is over."""
        search, length = self.search, len(self.texts[0]) + 1
        divisor, going = length**search.length_penalty, []
        for rank, (total, beam, token) in enumerate(self._candidates(scores, log_totals)):
            text = [*self.texts[beam], token]
            if token not in search.stop_ids and length < self.allowance:
                going.append((total, beam, text))
            elif rank < search.beams:
                self.finished.append((total / divisor, text))
        self.finished = sorted(self.finished, key=lambda entry: -entry[0])[: search.beams]
        going = going[: search.beams]
        if not going or (len(self.finished) == search.beams and going[0][0] / divisor <= self.finished[-1][0]):
            return []
        self.sums, parents, self.texts = map(list, zip(*going, strict=True))
        return parents


@paddle.no_grad()
def beam_search(decoder: Decoder, prompts: Prompts, search: Search) -> list[list[int]]:
    """Each prompt's best new tokens by log-probability / length ** length_penalty, with the token that stopped them."""
    searches = active = [_Beams(prompt, search.allowance(len(prompt)), search) for prompt in prompts]
    logits = decoder.start(prompts, max(beams.allowance for beams in searches), search.beams)
    while True:
        log_totals, scores = _log_totals(logits), host_scores(logits)
        rows, going, start = [], [], 0
        for beams in active:
            own = slice(start, start + len(beams.texts))
            if parents := beams.step(scores[own], log_totals[own]):
                rows += [start + parent for parent in parents]
                going.append(beams)
            start = own.stop
        if not (active := going):
            return [beams.finished[0][1] for beams in searches]
        logits = decoder.advance(np.array(rows), np.array([text[-1] for beams in active for text in beams.texts]))
