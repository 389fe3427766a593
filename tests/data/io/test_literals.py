"""Lists and objects in a cell, as JSON or as pandas writes them."""

import json
import random

import numpy as np
import pandas as pd
import pytest

from paddle_trainers.cli.main import main
from paddle_trainers.data.io.literals import parse_literal
from paddle_trainers.data.io.records import RowError

PROMPT = [{"role": "system", "content": "Be 'brief'"}, {"role": "user", "content": "hi\nthere"}]
ANSWER = [{"role": "assistant", "content": "yo"}]


def random_value(rng, depth):
    kinds = ["text", "number", "word", "list", "object"]
    kind = rng.choice(kinds if depth else kinds[:3])
    if kind == "text":
        return "".join(rng.choices([*"a '\"\\\n\t,:[]{}()é天\0😀", "None", "array("], k=rng.randrange(6)))
    if kind == "list":
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == "object":
        return {f"k'{number}": random_value(rng, depth - 1) for number in range(rng.randrange(3))}
    return rng.choice([7, -1.5, 1e-9, 2e30] if kind == "number" else [True, False, None])


def test_a_repr_reads_back_as_its_value():
    rng = random.Random(0)
    for _ in range(500):
        value = [random_value(rng, 3)]
        assert parse_literal(repr(value)) == parse_literal(json.dumps(value)) == value


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (np.array(["a long text " * 9, "b"]), ["a long text " * 9, "b"]),
        (np.array([1.0, 0.0]), [1, 0]),
        (np.array(PROMPT), PROMPT),
        ({"text": np.array(["a"], object), "start": np.array([3], np.int32)}, {"text": ["a"], "start": [3]}),
        ([("question", "answer")], [["question", "answer"]]),
    ],
)
def test_numpys_arrays_and_tuples_are_lists(value, wanted):
    assert parse_literal(str(value)) == wanted


@pytest.mark.parametrize(
    "text", ["[print('a')]", "[1 + 1]", "['a'", "['\\x']", str(np.arange(5000)), "['a', " * 10**5], ids=len
)
def test_anything_else_is_a_bad_row(text):
    with pytest.raises(RowError):
        parse_literal(text)


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_turns_in_a_cell_are_a_conversation_or_a_classified_text(tmp_path, capsys, spell, suffix):
    def inspected(**cells):
        table = pd.DataFrame([cells])
        (table.to_csv if suffix == "csv" else table.to_excel)(tmp_path / f"rows.{suffix}")
        assert main(["inspect", str(tmp_path / f"rows.{suffix}"), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert inspected(prompt=spell(PROMPT), completion=spell(ANSWER)) == {"messages": PROMPT + ANSWER}
    assert inspected(messages=spell(PROMPT + ANSWER)) == {"messages": PROMPT + ANSWER}
    assert inspected(text=spell(PROMPT), label=spell(["a", "b"])) == {"text": spell(PROMPT), "label": ["a", "b"]}
    staff = spell([{"name": "Ann", "role": "chef"}])
    assert inspected(src="List the staff", tgt=staff)["tgt"] == staff
