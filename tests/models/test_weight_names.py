import pytest

from paddle_trainers.models.weight_names import NameTable

TABLE = NameTable({"layers.*.norm1": "layer.*.attention.norm", "layers.*.experts.*": "layer.*.moe.*", "head": "out"})


@pytest.mark.parametrize(
    ("paddle_name", "torch_name"),
    [
        ("layers.12.norm1.weight", "layer.12.attention.norm.weight"),
        ("layers.0.norm1", "layer.0.attention.norm"),
        ("layers.1.experts.7.up.bias", "layer.1.moe.7.up.bias"),
        ("head.weight", "out.weight"),
    ],
)
def test_one_table_translates_both_ways(paddle_name, torch_name):
    assert TABLE.to_torch(paddle_name) == torch_name
    assert TABLE.to_paddle(torch_name) == paddle_name


@pytest.mark.parametrize("name", ["layers.0.norm10.weight", "header.weight", "other.head.weight", "layers.x.norm1"])
def test_only_whole_parts_at_the_start_match(name):
    assert TABLE.to_torch(name) == name
