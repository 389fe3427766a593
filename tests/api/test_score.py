import numpy as np
import pytest

from paddle_trainers import Scores, UserError, score
from tests.data.support import write_rows


def test_lists_are_scored_by_the_formula():
    # Row 1 shares 3 of 4 words, 2 of 3 pairs, 1 of 2 triples and no four in a row. Row 2 is its second reference.
    scores = score(["a b c d", "e f g h"], ["a b c x", ["y z y z", "e f g h"]])
    bleu = (7 / 8 * 5 / 6 * 3 / 4 * 1 / 2) ** (1 / 4)
    assert scores == Scores(0.875, round(5 / 6, 4), 0.875, round(bleu, 4), rows=2, tokenizer="auto", lowercase=False)


@pytest.mark.parametrize("keys", [{}, {"lowercase": True}, {"tokenizer": "legacy"}])
def test_a_file_gives_what_its_lists_give(tmp_path, keys):
    outputs = ["The pub is by the river", "an inn"]
    references = [["the pub is near the river"], ["a pub", "an old inn"]]
    rows = [{"answer": output, "references": texts} for output, texts in zip(outputs, references, strict=True)]
    from_file = score(write_rows(tmp_path / "a.jsonl", rows), columns={"output": "answer"}, **keys)
    assert from_file == score(outputs, references, **keys)
    assert from_file == score(np.array(outputs), map(np.array, references), **keys)


@pytest.mark.parametrize(
    ("arguments", "keys", "says"),
    [
        ([["a"]], {}, "needs a list of references"),
        ([["a"], "a"], {}, "needs a list of references"),
        (["a", "a"], {}, "in a list each"),
        ([["a", "b"], ["a"]], {}, "2 rows and references has 1"),
        ([["a"], [[]]], {}, "Row 1: the list of references is empty"),
        ([["a", "b"], ["a", None]], {}, "Row 2: .* not NoneType"),
        ([["a"], [{"content": "a"}]], {}, "not dict"),
        ([[], []], {}, "no rows"),
        ([["a"], ["a"]], {"data_sheet": "one"}, "data_sheet says how a file is read"),
        (["a.csv"], {"columns": 3}, "columns must be an object"),
        (["a.csv"], {"data_format": "xml"}, "data_format must be one of"),
    ],
)
def test_a_mistake_is_a_user_error(arguments, keys, says):
    with pytest.raises(UserError, match=says):
        score(*arguments, **keys)
