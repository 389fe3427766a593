from pathlib import Path

import pytest

from paddle_trainers import UserError
from paddle_trainers.models.head_spec import HeadSpec, describe_heads, heads_in


@pytest.mark.parametrize(
    ("model_type", "kind", "depth", "pooling"),
    [
        ("bert", "regression", 2, "cls"),
        ("roberta", "span", 1, "cls"),
        ("bert", "embedding", 0, "mean"),
        ("llama", "regression", 1, "last"),
        ("llama", "embedding", 0, "last"),
    ],
)
def test_the_usual_head_is_that_of_transformers(model_type, kind, depth, pooling):
    assert HeadSpec.usual({"model_type": model_type}, kind, depth=None) == HeadSpec(kind, depth, pooling)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("spam", {}, "Did you mean 'span'"),
        ("regression", {"pooling": "sum"}, "pooling is one of"),
        ("regression", {"depth": 0}, "cannot have depth 0"),
        ("embedding", {"depth": 1}, "cannot have depth 1"),
        ("single_label", {"labels": ["a", "a"]}, "at least 2 different labels"),
        ("multi_label", {}, "at least 1 different labels"),
        ("regression", {"labels": ["a"]}, "takes no labels"),
        ("yes_no", {"tokens": [3, 3]}, "the two ids of yes and no"),
        ("regression", {"label_names": ["a", "b"]}, "one label field"),
    ],
)
def test_a_head_that_cannot_be_is_refused(kind, fields, message):
    with pytest.raises(UserError, match=message):
        HeadSpec.usual({"model_type": "bert"}, kind, **fields)


def test_described_heads_are_read_back():
    specs = {"topic": HeadSpec("single_label", 2, "cls", ("a", "b")), "qa": HeadSpec("span", 1, "cls")}
    assert heads_in({"model_type": "bert", "task_head": describe_heads(specs, "qa")}, Path()) == (specs, "qa")
