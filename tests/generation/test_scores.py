import numpy as np
import pytest

from paddle_trainers.framework import paddle
from paddle_trainers.generation.scores import DeviceScores, HostScores, Sampling, likeliest, sample

each_class = pytest.mark.parametrize("scores_class", [HostScores, DeviceScores])


def sample_by_sorting(logits, sampling, random):
    order = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    cumulative = np.exp((logits[order].astype(np.float64) - logits.max()) / sampling.temperature).cumsum()
    nucleus = cumulative[: np.searchsorted(cumulative, sampling.top_p * cumulative[-1]) + 1]
    return int(order[np.searchsorted(nucleus, random.uniform(0, nucleus[-1]))])


def rows_with_ties_and_bans(spread):
    """The logits, each row's banned tokens, and the scores that those leave."""
    random = np.random.RandomState(0)
    logits = (random.normal(size=(24, 3000)) * spread).round(1).astype("float32")
    banned = [np.argsort(-row)[: number % 3] for number, row in enumerate(logits)]
    allowed = logits.copy()
    for row, tokens in zip(allowed, banned, strict=True):
        row[tokens] = -np.inf
    return paddle.to_tensor(logits), banned, allowed


@each_class
@pytest.mark.parametrize("spread", [0.0, 0.5, 6.0])
@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(0, 0.9137, 0.7), Sampling(40), Sampling(50, 0.513, 2.0), Sampling(9999, 1.0, 0.01)],
)
def test_samples_are_those_of_a_stable_sort(scores_class, spread, sampling):
    logits, banned, allowed = rows_with_ties_and_bans(spread)
    expected = [sample_by_sorting(row, sampling, np.random.RandomState(seed)) for seed, row in enumerate(allowed)]
    draws = [np.random.RandomState(seed).random_sample() for seed in range(len(allowed))]
    assert scores_class(logits, banned).sample(sampling, draws).tolist() == expected


@each_class
def test_candidates_are_ranked_among_the_allowed_and_scored_among_all(scores_class):
    logits, banned, allowed = rows_with_ties_and_bans(2.0)
    log_probs = allowed - np.log(np.exp(logits.numpy()).sum(axis=1, keepdims=True))
    tokens = np.argsort(-allowed, axis=1, kind="stable")[:, :30]
    assert scores_class(logits.clone(), banned).best().tolist() == tokens[:, 0].tolist()
    found = scores_class(logits, banned).candidates(30)
    assert found.tokens.tolist() == tokens.tolist()
    assert found.log_probs == pytest.approx(np.take_along_axis(log_probs, tokens, axis=1), abs=1e-5)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(top_k=2), [0, 5, 0, 3]),
        (Sampling(top_p=0.9), [1.5, 5, 0, 3]),
        (Sampling(temperature=0.5), [2.25, 25, 0.25, 9]),
    ],
)
def test_samples_follow_the_cut_distribution(sampling, weights):
    tokens = [sample(np.log([0.15, 0.5, 0.05, 0.3]), sampling, draw) for draw in np.arange(500) / 500]
    assert np.bincount(tokens, minlength=4) / 500 == pytest.approx(np.array(weights) / sum(weights), abs=0.003)


@pytest.mark.parametrize("size", [1, 7, 511, 512, 1500, 32128])
def test_likeliest_is_the_start_of_a_stable_sort(size):
    random = np.random.RandomState(size)
    for count in (1, 8, 600):
        scores = random.normal(size=size).round(1).astype("float32")
        scores[random.rand(size) < 0.3] = -np.inf
        scores[-1] = 3.5
        assert likeliest(scores, count).tolist() == np.argsort(-scores, kind="stable")[:count].tolist()
