import pytest

from paddle_trainers import UserError, inspect
from paddle_trainers.console import notice
from tests.data.support import TEMPLATE, byte_tokenizer, write_rows

ROWS = [{"src": "a", "tgt": "b" * length} for length in (1, 2, 3, 99)]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_CACHE", str(tmp_path / "cache"))
    byte_tokenizer(TEMPLATE).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_it_returns_the_rows_as_read_and_prints_nothing(tmp_path, capsys):
    path = tmp_path / "my.csv"
    path.write_text("question,reply\n" + "".join(f"{row['src']},{row['tgt']}\n" for row in ROWS))
    found = inspect(path, columns={"src": "question", "tgt": "reply"}, rows=2)
    split = found.splits["data"]
    assert (split.task, split.num_rows, split.lengths.tolist()) == ("causal_lm", 4, [2, 3, 4, 100])
    assert split.rows == ROWS[:2]
    assert list(split.all_rows()) == list(split.all_rows()) == ROWS
    assert found.mix == {}
    assert capsys.readouterr() == ("", "")


def test_with_a_model_it_returns_tokens_and_cuts(tmp_path, model, capsys):
    split = inspect(write_rows(tmp_path / "a.jsonl", ROWS), model=model, max_length=50, rows=4).splits["data"]
    (first,) = split.token_rows[0].sequences
    assert [text for text, trained in first.pieces if trained] == ["b<|close|>"]
    assert (sum(first.marked), len(first.tokens)) == (2, split.lengths[0])
    assert len(split.token_rows[3].sequences[0].tokens) == split.limits["max_length"] == 50
    assert "1 row truncated" in split.cuts
    assert list(split.all_rows()) == ROWS
    assert capsys.readouterr().out == ""


def test_the_answers_of_a_preference_have_their_roles(tmp_path, model):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "yes", "rejected": "no"}])
    split = inspect(path, model=model).splits["data"]
    prompt, *answers = split.token_rows[0].sequences
    assert (split.task, prompt.role, any(prompt.marked)) == ("dpo", "prompt", False)
    assert {answer.role: answer.pieces[0][0].partition("<")[0] for answer in answers} == {
        "chosen": "yes",
        "rejected": "no",
    }


def test_a_mix_has_each_sources_rows_in_an_epoch(tmp_path):
    found = inspect({write_rows(tmp_path / "a.jsonl", ROWS[:1]): 2, write_rows(tmp_path / "b.jsonl", ROWS): 1})
    assert list(found.splits) == ["train (a)", "train (b)"]
    assert found.mix == {"a": (1, 8), "b": (4, 4)}


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"colums": {}}, "Did you mean 'columns'"),
        ({"learning_rate": 1}, "inspect has no key 'learning_rate'"),
        ({"max_length": 9}, "needs --model"),
        ({"skip_bad_rows": "perhaps"}, "must be true or false"),
        ({"rows": -1}, "cannot be negative"),
        ({"rows": None}, "rows must be a whole number"),
        ({}, "line 5"),
    ],
)
def test_a_mistake_is_a_user_error(tmp_path, keys, says):
    with pytest.raises(UserError, match=says):
        inspect(write_rows(tmp_path / "a.jsonl", [*ROWS, {"src": "a"}]), **keys)


def test_each_call_gives_its_notices_and_leaves_the_callers_alone(tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", [*ROWS, {"src": "a"}, {"src": {"no": "text"}, "tgt": "b"}])
    notice("the caller's")
    capsys.readouterr()
    for _ in range(2):
        inspect(path, skip_bad_rows=True)
        assert "skipped" in capsys.readouterr().err
    notice("the caller's")
    assert capsys.readouterr().err == ""
