"""The server's arithmetic, against small cases worked from its formulas."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from paddle_trainers.federated.server import aggregation


def vectors(**values):
    return {name: {"w": np.float32(value)} for name, value in values.items()}


MODELS = vectors(a=[10, 20], b=[0, 0], c=[1, 1])
DELTAS = vectors(a=[4, 0], b=[0, 8], c=[-6, 6])
EXAMPLES = {"a": 1, "b": 3, "c": 4}
GROUPS = {"a": ["a", "b"], "b": ["b", "a"], "c": ["c"]}


def test_updates_are_averaged_by_examples_onto_each_clients_own_model():
    moved = aggregation.aggregate(MODELS, DELTAS, EXAMPLES, GROUPS)
    # a and b: 1/4 (4, 0) + 3/4 (0, 8) = (1, 6)
    assert {name: model["w"].tolist() for name, model in moved.items()} == {"a": [11, 26], "b": [1, 6], "c": [-5, 7]}
    assert MODELS["a"]["w"].tolist() == [10, 20]


def test_an_outside_weight_lets_the_other_groups_in():
    moved = aggregation.aggregate(MODELS, DELTAS, EXAMPLES, GROUPS, inside=2, outside=0.5)
    # a: weights 2, 6, 2 give (8 - 12, 48 + 12) / 10. c: weights 0.5, 1.5, 8 give (2 - 48, 12 + 48) / 10.
    assert moved["a"]["w"] == pytest.approx([9.6, 26])
    assert moved["c"]["w"] == pytest.approx([-3.6, 7])


def test_distance_is_one_less_the_cosine_of_all_parameters_joined():
    random = np.random.RandomState(0)
    deltas = [{"a": random.randn(300, 300).astype("f"), "b": 100 * random.randn(7).astype("f")} for _ in range(4)]
    flat = [np.r_[delta["a"].ravel(), delta["b"]] for delta in deltas]
    assert aggregation.cosine_distances(deltas) == pytest.approx(cdist(flat, flat, "cosine"), abs=1e-9)
    extremes = vectors(zero=[0, 0], huge=[3e38, 3e38], small=[1, 1])
    assert aggregation.cosine_distances(list(extremes.values())).round(9).tolist() == [[0, 1, 1], [1, 0, 0], [1, 0, 0]]


def test_clusters_use_average_linkage():
    def split(to_a, to_b, to_d):
        """a and b merge first. c then joins them if it is nearer on average than it is to d."""
        distances = np.array([[0, 0.1, to_a, 2], [0.1, 0, to_b, 2], [to_a, to_b, 0, to_d], [2, 2, to_d, 0]])
        return aggregation.clusters(list("abcd"), distances, 2)["c"]

    assert split(0.2, 1.0, 0.5) == ["c", "d"]  # single linkage would join a and b
    assert split(0.2, 1.0, 0.7) == ["a", "b", "c"]  # complete linkage would join d
    assert aggregation.clusters(["a"], np.zeros((1, 1)), 2) == {"a": ["a"]}


def test_a_ranking_starts_with_the_client_even_beside_an_equal_update():
    distances = aggregation.cosine_distances(list(vectors(a=[1, 0], b=[2, 0], c=[-1, 0], d=[1, 1]).values()))
    assert aggregation.rankings(list("abcd"), distances)["b"] == list("badc")


@pytest.mark.parametrize(
    ("group", "most", "near", "far"),
    [("abc", 1, "b", "e"), ("abc", 3, "bc", "de"), ("abcde", 9, "bcde", ""), ("a", 2, "", "de")],
)
def test_positives_are_the_nearest_of_the_group_and_negatives_the_farthest_outside(group, most, near, far):
    assert aggregation.contrast_peers(list("abcde"), list(group), most) == (list(near), list(far))


def test_a_synthetic_row_weighs_one_drawn_client_most():
    states = [np.tile(np.eye(3, dtype="f")[client], (300, 1 + client, 1)) for client in range(3)]
    mixed = aggregation.mixed_states(states, 0.6, seed=0)
    assert np.sort(mixed[:, 0]) == pytest.approx(np.tile([0.2, 0.2, 0.6], (300, 1)))
    assert np.bincount(mixed[:, 0].argmax(axis=1)).min() > 75
    assert (mixed[:, 2, :2] == 0).all()
    assert (mixed[:, 2, 2] == mixed[:, 0, 2]).all()
