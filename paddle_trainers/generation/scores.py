"""Picks tokens from a step's logits where those are: with NumPy on a CPU, and with Paddle on any other device.

Tokens rank by their scores, and equal ones by their ids. A sample is the token at which the probabilities, summed in
that order, reach a random draw. Both classes give the same tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.models.tensors import host_view

Tensor: TypeAlias = paddle.Tensor

_COLUMNS = 512
_BANDS = 4096
_BANDS_PER_UNIT = 128  # of log-probability
_FIRST_TRY = 1024  # of the likeliest tokens, on a device
_LOWEST = float(np.finfo(np.float32).min)


class Sampling(NamedTuple):
    """From the `top_k` likeliest tokens (0: all), cut to the probability `top_p`."""

    top_k: int = 0
    top_p: float = 1.0
    temperature: float = 1.0


class Candidates(NamedTuple):
    """Each row's likeliest tokens, best first, with their log-probabilities before any token was banned."""

    tokens: np.ndarray
    log_probs: np.ndarray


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


def sample(scores: np.ndarray, sampling: Sampling, draw: float) -> int:
    """`draw` is in [0, 1). The tokens fall into bands by their scores, and only a band that is asked for is sorted."""
    top = scores.max()
    if not np.isfinite(top):
        return int(scores.argmax())
    tokens = likeliest(scores, sampling.top_k) if sampling.top_k else np.arange(len(scores))
    if sampling.top_k:
        scores = scores[tokens]
    log_weights = (scores.astype(np.float64) - top) / sampling.temperature
    weights = np.exp(log_weights)
    bands = np.minimum(log_weights * -_BANDS_PER_UNIT, _BANDS).astype(np.intp)
    band_sums = np.bincount(bands, weights).cumsum()

    def first_to_reach(target: float) -> tuple[int, float]:
        """The token at which the sum reaches `target`, and the sum there."""
        band = np.searchsorted(band_sums, min(target, band_sums[-1]))
        members = np.flatnonzero(bands == band)
        members = members[np.argsort(-scores[members], kind="stable")]
        sums = weights[members].cumsum() + (band_sums[band - 1] if band else 0)
        rank = np.searchsorted(sums, min(target, sums[-1]))
        return int(tokens[members[rank]]), sums[rank]

    nucleus = band_sums[-1]
    if sampling.top_p < 1:
        _, nucleus = first_to_reach(sampling.top_p * nucleus)
    token, _ = first_to_reach(draw * nucleus)
    return token


class HostScores:
    """`banned` has the tokens that each row may not take. May overwrite the logits."""

    def __init__(self, logits: Tensor, banned: Sequence[np.ndarray]) -> None:
        self.logits = logits
        self.banned = banned

    def _allowed(self) -> np.ndarray:
        self.logits = self.logits.astype("float32").contiguous()
        scores = host_view(self.logits)
        for row, tokens in zip(scores, self.banned, strict=True):
            row[tokens] = -np.inf
        return scores

    def best(self) -> np.ndarray:
        return self._allowed().argmax(axis=1)

    def sample(self, sampling: Sampling, draws: Sequence[float]) -> np.ndarray:
        return np.array([sample(row, sampling, draw) for row, draw in zip(self._allowed(), draws, strict=True)])

    def candidates(self, count: int) -> Candidates:
        log_sum_exp = self._log_sum_exp()
        scores = self._allowed()
        tokens = np.stack([likeliest(row, count) for row in scores])
        return Candidates(tokens, np.take_along_axis(scores, tokens, axis=1) - log_sum_exp[:, None])

    def _log_sum_exp(self) -> np.ndarray:
        """Of each row: the first class's logit plus its loss, for which there is a fused op."""
        logits = self.logits
        first = logits[:, 0].astype("float32").numpy()
        labels = paddle.zeros([logits.shape[0]], "int64")
        return first + kernels_for(logits.dtype).cross_entropy(logits.clone(), labels, 0.0, None).nll.numpy()


class DeviceScores:
    """As `HostScores`, with at most one upload, and with no copy of the logits to the host."""

    def __init__(self, logits: Tensor, banned: Sequence[np.ndarray]) -> None:
        self.logits = logits
        self.vocabulary = logits.shape[1]
        cells = [row * self.vocabulary + tokens for row, tokens in enumerate(banned)]
        self.banned_cells = np.unique(np.concatenate(cells))

    def _allowed(self, cells: Tensor | None = None) -> Tensor:
        """`cells` are the `banned_cells`, if they have been uploaded."""
        if not len(self.banned_cells):
            return self.logits
        cells = paddle.to_tensor(self.banned_cells) if cells is None else cells.astype("int64")
        lowest = paddle.full(cells.shape, -np.inf, "float32")
        return paddle.scatter(self.logits.astype("float32").flatten(), cells, lowest).reshape(self.logits.shape)

    def _likeliest(self, scores: Tensor, count: int) -> Tensor:
        """Paddle ranks equal scores in any order, so each loses a little by its id, in digits that float32 lacks."""
        wide = scores.astype("float32").clip(min=_LOWEST).astype("float64")
        ids = paddle.arange(self.vocabulary, dtype="float64")
        _, tokens = paddle.topk(wide - ids * (wide.abs() + 2.0**-120) * 2.0**-46, min(count, self.vocabulary))
        return tokens

    def best(self) -> np.ndarray:
        return self._allowed().argmax(axis=1).numpy()

    def sample(self, sampling: Sampling, draws: Sequence[float]) -> np.ndarray:
        uploaded = paddle.to_tensor(np.concatenate([draws, self.banned_cells]))
        rows = len(draws)
        scores = self._allowed(uploaded[rows:]).astype("float32")
        tokens = self._sample_among(scores, sampling, uploaded[:rows], sampling.top_k or _FIRST_TRY)
        if tokens.min() < 0:
            tokens = self._sample_among(scores, sampling, uploaded[:rows], self.vocabulary)
        return tokens

    def _sample_among(self, scores: Tensor, sampling: Sampling, draws: Tensor, count: int) -> np.ndarray:
        """Ranks only the `count` likeliest tokens, and gives -1 for a row for which those are too few."""
        tokens = self._likeliest(scores, count)
        wide = scores.astype("float64")
        weights = ((wide - wide.max(axis=1, keepdim=True)) / sampling.temperature).exp()
        sums = paddle.index_sample(weights, tokens).cumsum(axis=1)
        ranked = sums[:, -1:]
        has_all = bool(sampling.top_k) or count >= self.vocabulary
        nucleus = ranked if has_all else weights.sum(axis=1, keepdim=True)

        def rank_that_reaches(target: Tensor) -> Tensor:
            return (sums < target).astype("int64").sum(axis=1, keepdim=True).clip(max=sums.shape[1] - 1)

        if sampling.top_p < 1:
            needed = sampling.top_p * nucleus
            target = draws.unsqueeze(1) * paddle.index_sample(sums, rank_that_reaches(needed))
        else:
            target = draws.unsqueeze(1) * nucleus
            needed = target
        chosen = paddle.index_sample(tokens, rank_that_reaches(target))
        return paddle.where(needed > ranked, paddle.full_like(chosen, -1), chosen).numpy()[:, 0]

    def candidates(self, count: int) -> Candidates:
        scores = self._allowed().astype("float32")
        tokens = self._likeliest(scores, count)
        log_sum_exp = paddle.logsumexp(self.logits.astype("float32"), axis=1, keepdim=True)
        return Candidates(tokens.numpy(), (paddle.index_sample(scores, tokens) - log_sum_exp).numpy())


def scores_of(logits: Tensor, banned: Sequence[np.ndarray]) -> HostScores | DeviceScores:
    """On a CPU, NumPy is many times faster than Paddle at this."""
    return HostScores(logits, banned) if logits.place.is_cpu_place() else DeviceScores(logits, banned)
