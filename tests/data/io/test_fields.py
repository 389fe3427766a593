import pytest

from paddle_trainers.data.io.fields import as_references
from paddle_trainers.data.io.records import RowError


@pytest.mark.parametrize(
    ("value", "references"),
    [
        (None, None),
        (" ", None),
        ("[]", None),
        (float("nan"), None),
        (["a", 7], ["a", "7"]),
        ('["a", "b"]', ["a", "b"]),
        ('[\n  "a",\n  "b"\n]', ["a", "b"]),
        ("[7, 1.50]", ["7", "1.50"]),
        ("['a', \"it's\"]", ["a", "it's"]),
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("one text", ["one text"]),
        ("[1] See above", ["[1] See above"]),
        ('[{"name": "clock"}]', ['[{"name": "clock"}]']),
    ],
)
def test_references_are_a_list_such_a_list_in_a_cell_or_one_text(value, references):
    assert as_references(value) == references


@pytest.mark.parametrize("value", ['["a", "b"', "['a', 'b'", "['a' ... 'z']", [["a"]]])
def test_a_broken_list_of_references_is_not_taken_for_one_text(value):
    with pytest.raises(RowError, match="field 'references'"):
        as_references(value)
