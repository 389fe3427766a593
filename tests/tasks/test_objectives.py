"""Each loss against its formula, written out a row at a time, and span decoding against trying every span."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, log_softmax

from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.models.head_spec import KINDS, HeadSpec
from paddle_trainers.tasks.objectives.choice import choose_objective
from paddle_trainers.tasks.objectives.span_search import best_span, max_context_windows

WIDTH = 6
GROUPS = [[1, 0, 0], [1], [1, 0], [1, 0, 0, 0]]


def drawn(*shape):
    return np.random.RandomState(0).normal(size=shape).astype(np.float32)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def mean_loss(kind, outputs, labels, sizes=None, lengths=None, names=(), task=None, **settings):
    """The loss as it is logged, and the accuracy."""
    spec = HeadSpec.usual({"model_type": "bert"}, kind, labels=tuple(names))
    objective = choose_objective(task or KINDS[kind][0], spec, SimpleNamespace(**settings), WIDTH, None)
    lengths = np.array(lengths or [1] * len(labels))
    ids = np.zeros(lengths.sum(), int)
    rows = Sequences(ids, ids, lengths, np.array(labels), np.array(sizes or [1] * len(labels)))
    total, counts = objective.loss(paddle.to_tensor(outputs), rows)
    return float(total) / objective.units(rows), counts.accuracy().get("accuracy")


def binary(logits, labels):
    return -np.mean(labels * np.log(expit(logits)) + (1 - labels) * np.log(expit(-logits)))


def test_single_label_with_smoothing_skips_rows_without_a_label():
    logits = drawn(4, 3)
    labels = [2, -100, 0, 1]
    chances = log_softmax(logits[[0, 2, 3]], axis=1)
    kept = [2, 0, 1]
    wanted = -0.8 * chances[range(3), kept].mean() - 0.2 * chances.mean(), np.mean(chances.argmax(1) == kept)
    assert mean_loss("single_label", logits, labels, names="abc", label_smoothing=0.2) == pytest.approx(wanted)


def test_multi_label_is_right_only_on_every_label():
    logits = drawn(4, 3)
    labels = (logits > 0).astype(float)
    labels[1, 2] = 1 - labels[1, 2]
    assert mean_loss("multi_label", logits, labels, names="abc") == pytest.approx((binary(logits, labels), 0.75))


def test_regression():
    outputs = drawn(3, 1)
    labels = [0.5, np.nan, -2.0]
    assert mean_loss("regression", outputs, labels) == (pytest.approx(np.nanmean((outputs[:, 0] - labels) ** 2)), None)


def test_reranking():
    scores = drawn(10, 1)
    labels = np.concatenate(GROUPS)
    sizes = list(map(len, GROUPS))
    found = mean_loss("regression", scores, labels, sizes, task="reranker")
    assert found == pytest.approx((binary(scores[:, 0], labels), np.mean((scores[:, 0] > 0) == labels)))
    contested = [group for group in np.split(scores[:, 0], np.cumsum(sizes)[:-1]) if len(group) > 1]
    wanted = np.mean([(-log_softmax(group / 0.5)[0], group.argmax() == 0) for group in contested], axis=0)
    found = mean_loss("regression", scores, labels, sizes, task="reranker", loss_type="listwise", loss_temperature=0.5)
    assert found == pytest.approx(wanted, rel=1e-5)


def pairs(labels, **settings):
    vectors = unit(drawn(2 * len(labels), WIDTH) + 0.7)
    loss = mean_loss("embedding", vectors, np.repeat(np.array(labels, float), 2), [2] * len(labels), **settings)[0]
    return pytest.approx(loss, rel=1e-5), vectors[::2], vectors[1::2]


def test_cosine_with_matryoshka_prefixes():
    labels = [0.2, 1, -0.5]
    found, first, second = pairs(labels, matryoshka_sizes=[WIDTH, 2], matryoshka_weights=[1.0, 0.25])
    whole, prefix = (np.mean(((unit(first[:, :n]) * unit(second[:, :n])).sum(1) - labels) ** 2) for n in (WIDTH, 2))
    assert found == whole + 0.25 * prefix


def test_contrastive():
    labels = np.array([1, 0, 0, 1, 0])
    found, first, second = pairs(labels, loss_type="contrastive", contrastive_margin=0.8)
    distance = 1 - (first * second).sum(1)
    assert found == np.mean(0.5 * (labels * distance**2 + (1 - labels) * np.maximum(0, 0.8 - distance) ** 2))


@pytest.mark.parametrize("labels", [[1, 0, 0, 1, 0, 1, 1, 0], [1, 0, 0, 0, 0], [1, 1, 1, 1]])
def test_online_contrastive_counts_hard_pairs_only(labels):
    found, first, second = pairs(labels, loss_type="online_contrastive", contrastive_margin=0.9)
    near, far = ((1 - (first * second).sum(1))[np.array(labels) == label] for label in (1, 0))
    terms = [d**2 for d in near if d > (min(far) if len(far) > 1 else near.mean())]
    terms += [max(0, 0.9 - d) ** 2 for d in far if d < (max(near) if len(near) > 1 else far.mean())]
    assert sum(terms) > 0 and found == sum(terms) / len(labels)


@pytest.mark.parametrize("settings", [{}, {"in_batch_negatives": False}, {"false_negative_margin": 0.1}])
def test_infonce(settings):
    labels = np.concatenate([[-100, *group] for group in GROUPS])
    sizes = [len(group) + 1 for group in GROUPS]
    vectors = unit(drawn(len(labels), WIDTH))
    terms = []
    rows = np.split(vectors, np.cumsum(sizes)[:-1])
    for number, (query, positive, *rivals) in enumerate(rows):
        if settings.get("in_batch_negatives", True):
            rivals += [document for other, row in enumerate(rows) if other != number for document in row[1:]]
        elif not rivals:
            continue
        limit = query @ positive + settings.get("false_negative_margin", 2)
        cosines = np.array([query @ positive, *(query @ rival for rival in rivals if query @ rival <= limit)])
        terms.append((-log_softmax(cosines / 0.1)[0], cosines.argmax() == 0))
    found = mean_loss("embedding", vectors, labels, sizes, loss_type="infonce", **settings)
    assert found == pytest.approx(np.mean(terms, axis=0), rel=1e-5)


def test_a_span_past_its_sequence_is_ignored():
    logits = drawn(12, 2)
    labels = [[1, 3], [0, 7], [2, 2]]
    first, _, third = (log_softmax(part, axis=0) for part in np.split(logits, [5, 8]))
    wanted = -(first[1, 0] + first[3, 1] + third[2, 0] + third[2, 1]) / 4
    assert mean_loss("span", logits, labels, lengths=[5, 3, 4])[0] == pytest.approx(wanted)


def test_a_token_belongs_to_the_window_with_most_context():
    assert max_context_windows([[3, 0, 6], [3, 3, 6], [3, 6, 4]], 10).tolist() == [0, 0, 0, 0, 0, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("seed", range(10))
def test_decoding_finds_the_best_allowed_span(seed):
    random = np.random.RandomState(seed)
    places = [[4, 0, 12], [4, 5, 12], [4, 10, 9]]
    logits = [random.normal(size=(5 + count, 2)) for *_, count in places]
    owner = max_context_windows(places, 19)
    spans = [
        (values[4 + start, 0] + values[4 + end, 1], 10 * (first + start), 10 * (first + end) + 7)
        for window, (values, (_, first, count)) in enumerate(zip(logits, places, strict=True))
        for start in range(count)
        for end in range(start, min(start + 3, count))
        if owner[first + start] == window
    ]
    found = best_span(logits, {"offsets": [[10 * i, 10 * i + 7] for i in range(19)], "places": places}, 3, 0)
    assert (found.score, found.start, found.end) == max(spans)
    assert found.null_score == min(values[0].sum() for values in logits)
