from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import accuracy_score

from paddle_trainers.errors import UserError
from paddle_trainers.metrics import compute_metrics_not_do_generation


def accuracy(predictions, labels):
    return compute_metrics_not_do_generation(SimpleNamespace(predictions=predictions, label_ids=labels))


@pytest.mark.parametrize("form", ["ids", "ids with an axis", "lists", "logits"])
def test_equals_scikit_learn_on_the_supervised_positions(form):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(6, 9, 3))
    ids = logits.argmax(-1)
    labels = rng.choice([-100, 0, 1, 2], size=ids.shape)
    predictions = {"ids": ids, "ids with an axis": ids[..., None], "lists": ids.tolist(), "logits": logits}[form]
    assert accuracy(predictions, labels) == {"accuracy": accuracy_score(labels[labels >= 0], ids[labels >= 0])}


def test_other_shapes_are_refused():
    with pytest.raises(UserError, match=r"shape \[2, 3\] do not match labels of shape \[3, 2\]"):
        accuracy(np.zeros((2, 3)), np.zeros((3, 2)))


def test_no_supervised_position_is_refused():
    with pytest.raises(UserError, match="other than -100"):
        accuracy([[1]], [[-100]])
