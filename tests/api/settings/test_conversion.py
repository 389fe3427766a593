import enum
from typing import Any

import pytest

from paddle_trainers.api.settings.conversion import Words, convert


class Strategy(enum.Enum):
    NO = "no"


@pytest.mark.parametrize(
    ("value", "hint", "expected"),
    [
        (Words(["1e3"]), int, 1000),
        (Words(["1_000"]), int, 1000),
        (Words(["-1"]), int, -1),
        (Words([str(2**53 + 1)]), int, 2**53 + 1),
        (4.0, int, 4),
        (2, float, 2.0),
        ("3e-5", float, 3e-5),
        (Words(["None"]), int | None, None),
        (Words(["None"]), str | None, "None"),
        (Words([]), bool, True),
        (Words(["F"]), bool, False),
        (Words(["Yes"]), bool, True),
        (0, bool, False),
        (7, str, "7"),
        (1.5, str, "1.5"),
        (Words(["[a]"]), str, "[a]"),
        (False, Strategy, "no"),
        ("q_proj", list[str] | None, ["q_proj"]),
        (Words(["8", "1e1"]), list[int], [8, 10]),
        (Words(["[[1, 2]]"]), list[list[int]], [[1, 2]]),
        (Words(["src=Last, first"]), dict[str, str], {"src": "Last, first"}),
        (Words(["src=a=b"]), dict[str, str], {"src": "a=b"}),
        ({"src": 1}, dict[str, str], {"src": "1"}),
        (Words(["a=[0,1],b=true", "c=relu"]), dict[str, Any], {"a": [0, 1], "b": True, "c": "relu"}),
    ],
)
def test_accepted_forms(value, hint, expected):
    assert repr(convert(value, hint)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "hint", "message"),
    [
        (Words(["2.5"]), int, "must be a whole number, not '2.5'"),
        (Words(["nan"]), int, "a whole number"),
        (Words(["1", "2"]), int, "not '1 2'"),
        (Words([]), int, "a whole number"),
        (True, int, "a whole number"),
        (Words(["nan"]), float, "a number"),
        (Words(["inf"]), float, "a number"),
        (10**400, float, "a number"),
        (Words(["nan"]), list[float], "a list"),
        (Words(["[" * 10**5]), list[str], "a list"),
        (2, bool, "true or false"),
        (True, str, "text"),
        (["a"], str, "text"),
        (Words(["question"]), dict[str, str], "an object"),
        (Words(['["ab"]']), dict[str, str], "an object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refused_forms(value, hint, message):
    with pytest.raises(ValueError, match=message):
        convert(value, hint)
