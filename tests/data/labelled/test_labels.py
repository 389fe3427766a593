"""Labels mean what their author meant, or the run asks."""

import random

import pytest

from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.labelled.labels import LabelReader
from paddle_trainers.data.labelled.numbers import as_number
from paddle_trainers.data.labelled.problems import infer_problem
from paddle_trainers.errors import UserError


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["4,5", "1,25", "3"], "'1,25', '4,5' may be scores or names.*problem_type.*label_separator"),
        (["13%", "50%"], "may be scores or names"),
        (["$3.50", "2"], "may be scores or names"),
        (["1.1", "1.10", "2.1"], "'1.1', '1.10' are one number, but may be codes"),
        (["0.1", "0.2", "0.3", "0.4", "0.5", "n/a"], "some are not: 'n/a'"),
    ],
)
def test_labels_with_two_readings_stop_the_run_until_problem_type_decides(labels, message):
    with pytest.raises(UserError, match=message):
        infer_problem(labels)
    assert sorted(LabelReader("train", "single_label", labels).names()) == sorted(labels)


@pytest.mark.parametrize(
    "labels", [["1", "2", "other"], ["1.5", "2.5", "none"], ["a,b", "c"], ["+", "-"], ["C", "C++"]]
)
def test_plain_classes_get_no_word(labels, capsys):
    assert len(LabelReader("train", infer_problem(labels), labels).names()) == len(labels)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "alike", [["NEGATIVE", "Negative"], ["top up", "top_up"], ["01", "1"], ["A", "Ａ"], ["yes", "yes."]]
)
def test_look_alikes_are_named(alike, capsys):
    assert len(LabelReader("train", "single_label", [*alike, "other"]).names()) == 3
    assert f"look alike, and each is a class of its own: {alike[0]!r}, {alike[1]!r}." in capsys.readouterr().err


def test_a_score_reads_back_however_its_country_writes_it():
    rng = random.Random(0)
    for _ in range(300):
        number = round(rng.uniform(-1, 1) * 10 ** rng.randrange(8), 2)
        group, point = rng.choice([",.", ".,", " ,", "\u202f,", "'.", ("", ",")])
        digits = f"{abs(number):,.2f}".translate({ord(","): group, ord("."): point})
        text = rng.choice(["{}", "${}", "{} €"]).format(digits)
        if number < 0:
            text = rng.choice(["-{}", "({})", "−{}"]).format(text)
        assert as_number(text, "score") == number, text
    assert [as_number(text, "score") for text in ("12.5%", "0,125", "1.250")] == [0.125, 0.125, 1.25]
    assert LabelReader("train", "regression", ["4,5"]).target("4,5", {}) == 4.5


@pytest.mark.parametrize(("text", "message"), [("1,250", "may be 1250 or 1.25"), ("1,2,3", "finite"), ("(5", "finite")])
def test_a_score_is_never_guessed(text, message):
    with pytest.raises(RowError, match=message):
        as_number(text, "score")
