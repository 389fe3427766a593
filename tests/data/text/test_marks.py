"""Marks of untrained answers, content in parts, and columns that change what a row means."""

import csv
import json
import random

import pytest

from paddle_trainers.cli.main import main
from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prompts import needs_template, read_prompts
from tests.data.support import TEMPLATE, byte_tokenizer, prepared, turns, write_rows

YES = [True, 1, 1.0, "true", "1", "TRUE"]
NO = [False, 0, 0.0, "false", "0", "False"]


@pytest.fixture
def read(tmp_path, capsys):
    """The rows as they are read, and what is said on stderr."""

    def read(rows, *flags, status=0):
        path = rows if not isinstance(rows, list) else write_rows(tmp_path / "a.jsonl", rows)
        assert main(["inspect", str(path), "--json", "--task", "causal_lm", *flags]) == status
        out, err = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()], err

    return read


def test_every_spelling_of_a_mark_means_what_weight_does(read):
    rng = random.Random(0)
    rows = []
    expected = []
    for _ in range(200):
        trained = [rng.random() < 0.5 for _ in range(rng.randint(1, 3))] + [True]
        rng.shuffle(trained)
        marks = [rng.choice(YES if each else NO) for each in trained]
        messages = turns(*"ab" * len(trained))
        way = rng.choice(["weight", "loss", "loss_weight", "loss_scale", "train", "masked", "label", "label of turns"])
        if way == "label":
            rows.append({"messages": messages, "label": rng.choice([marks, json.dumps(marks)])})
        elif way == "label of turns":
            rows.append({"messages": messages, "label": [each for mark in marks for each in (0, mark)]})
        else:
            for answer, mark, is_trained in zip(messages[1::2], marks, trained, strict=True):
                answer[way] = not is_trained if way == "masked" else mark
            rows.append({"messages": messages})
        expected.append(trained)
    got, told = read(rows)
    assert [["weight" not in turn for turn in row["messages"][1::2]] for row in got] == expected
    assert not told


@pytest.mark.parametrize("column", ["label", "kto_tag"])
def test_a_kto_files_bad_answers_are_left_out(read, column, tmp_path):
    (tmp_path / "kto.csv").write_text(f"prompt,completion,{column}\na,good,True\nb,bad,False\n")
    got, told = read(tmp_path / "kto.csv")
    assert got == [{"src": "a", "tgt": "good"}]
    assert "left out 1 row" in told and f"rows whose {column!r} is 0 or false" in told
    assert len(read(tmp_path / "kto.csv", "--columns", "label=")[0]) == 2


def test_a_label_that_is_a_topic_or_the_target_is_no_mark(read):
    assert read([{"src": "a", "tgt": "b", "label": "sport"}]) == ([{"src": "a", "tgt": "b"}], "")
    assert len(read([{"src": "a", "tgt": "b", "label": number} for number in range(3)])[0]) == 3
    assert read([{"text": "a", "label": 0}], "--columns", "src=text,tgt=label") == ([{"src": "a", "tgt": "0"}], "")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"src": ["a", "c"], "tgt": ["b", "d"], "label": [1]}, "one mark for each answer, and has 1 for 2"),
        ({"messages": [*turns("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}, "must be 0 or 1"),
        ({"src": "a", "tgt": "b", "is_system": 1}, "no other prompt follows"),
        ({"messages": turns("a", [{"type": "text", "text": "b", "train": False}])}, "only a whole turn"),
        ({"messages": turns("a", [{"type": "text"}])}, "'messages[1].content[0].text' is missing"),
        ({"messages": turns("a", "b"), "chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_a_mark_that_cannot_be_honoured_makes_a_bad_row(read, row, message):
    assert message in read([row], status=2)[1]


@pytest.mark.parametrize(
    "more",
    [{"context": "x"}, {"rejected": "x"}, {"images": ["x.png"]}, {"weight": 0.5}, {"label": "bad"}, {"reasoning": "x"}],
    ids=str,
)
def test_a_column_that_changes_what_a_row_means_gets_a_notice(read, more):
    (name,) = more
    assert f"the values of {name!r} are not read" in read([{"src": "a", "tgt": "b", **more}])[1]
    assert not read([{"src": "a", "tgt": "b", name: None}])[1]


def answered(**fields):
    """Two rounds, of which the first answer has these fields."""
    messages = turns(*"abcd")
    messages[1].update(fields)
    return {"messages": messages}


def write_table(path, *rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize("template", [None, TEMPLATE])
@pytest.mark.parametrize(
    "row",
    [
        {"src": "a", "tgt": "SECRET", "label": False},
        {"instruction": "a", "output": "SECRET", "kto_tag": False},
        {"src": ["a", "c"], "tgt": ["b", "SECRET"], "label": [1, 0]},
        {"messages": [*turns("a"), {"role": "assistant", "content": "SECRET", "weight": 0}]},
    ],
    ids=str,
)
def test_no_mark_puts_the_last_answer_into_a_prompt(row, template, tmp_path):
    tokenizer = byte_tokenizer(template)
    path = write_rows(tmp_path / "test.jsonl", [row])
    chat = bool(template) or needs_template(path, DataSettings())
    (generated,) = read_prompts(path, DataSettings(), tokenizer, chat=chat)
    predicted = prepared(tmp_path, tokenizer, ["test"])["test"].example(0)
    for example in (generated, predicted):
        assert "SECRET" not in tokenizer.decode(example.prompt_ids)
        assert example.tgt == "SECRET"


@pytest.mark.parametrize(
    ("column", "values"),
    [("label", [1, 0, 0]), ("label", [0] * 110 + [1, 2]), ("weight", [1] * 110 + [2]), ("loss", [0.0, "n/a", 1.0])],
)
def test_a_column_of_plain_numbers_trains_every_row(read, column, values):
    got, told = read([{"src": "a", "tgt": "b", column: value} for value in values])
    assert len(got) == len(values)
    assert f'set columns to {{"label": "{column}"}}' in told


def test_columns_makes_numbers_a_mark(read):
    rows = [{"src": "a", "tgt": "good", "label": 1}, {"src": "a", "tgt": "bad", "label": 0}]
    assert read(rows, "--columns", "label=label")[0] == [{"src": "a", "tgt": "good"}]


@pytest.mark.parametrize("dirt", ["n/a", "#N/A", "flase", "2"])
def test_a_dirty_cell_among_marks_is_a_bad_row(read, dirt, tmp_path):
    rows = [("src", "tgt", "label"), ("a", "x", dirt), ("a", "good", True), ("a", "bad", False)]
    path = write_table(tmp_path / "kto.csv", *rows)
    assert "line 2: field 'label' must be 0 or 1" in read(path, status=2)[1]
    assert read(path, "--skip_bad_rows", "true")[0] == [{"src": "a", "tgt": "good"}]


def test_classes_that_include_false_are_no_marks(read):
    got, told = read([{"src": "a", "tgt": "b", "label": label} for label in ("false", "half-true", "mostly-true")])
    assert len(got) == 3
    assert "the values of 'label' are not read" in told


def test_every_mark_column_is_read_wherever_it_starts(read):
    good = {"src": "a", "tgt": "good", "label": True}
    rows = [*[good] * 110, {"src": "a", "tgt": "bad", "label": True, "train": False}, {**good, "label": False}]
    assert read(rows)[0] == [{"src": "a", "tgt": "good"}] * 110


@pytest.mark.parametrize("mark", [{"label": 0}, {"mask": True}, {"step_loss_mask": 0}], ids=str)
def test_other_trainers_marks_in_a_turn(read, mark):
    ((row,), told) = read([answered(**mark)])
    assert (row["messages"], told) == (answered(weight=0)["messages"], "")


@pytest.mark.parametrize(
    "field",
    [
        {"loss": 0.37},
        {"loss_scale": 2.0},
        {"mask": 1},
        {"reasoning": {"effort": "low"}},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
    ],
    ids=str,
)
def test_a_turns_field_that_cannot_be_followed_gets_a_notice(read, field):
    (name,) = field
    got, told = read([answered(**field), answered(), answered(**field)])
    assert got == [answered()] * 3
    assert "in 2 rows" in told and repr(name) in told


def test_erniekits_system_text(read):
    row = {"src": ["S", "a", "c"], "tgt": ["", "b", "d"], "label": [0, 0, 1], "is_system": 1}
    got, told = read([row, {"src": ["a", "c"], "tgt": ["b", "d"], "is_system": 0}])
    assert got == [{"messages": turns(system="S") + answered(weight=0)["messages"]}, answered()]
    assert not told


def test_alpacas_context_stays_out_of_the_prompt_unless_it_is_named(read):
    rows = [{"instruction": "a", "context": "c", "output": "b"}]
    got, told = read(rows)
    assert got == [{"src": "a", "tgt": "b"}]
    assert "the values of 'context' are not read" in told
    assert read(rows, "--columns", "input=context") == ([{"src": "a\n\nc", "tgt": "b"}], "")


@pytest.mark.parametrize("header", [("src", "tgt"), ("instruction", "output")])
@pytest.mark.parametrize(
    ("prompt", "target"),
    [
        (json.dumps(turns("hi", "yo")), "A greeting."),
        ("Write a chat", json.dumps(turns("hi"))),
        ("Write a chat", json.dumps(turns("hi", "yo"))),
        ("Edges?", json.dumps([{"from": "A", "to": "B", "value": 3}])),
    ],
)
def test_turns_in_a_cell_that_ask_for_no_answer_are_text(read, header, prompt, target, tmp_path):
    assert read(write_table(tmp_path / "a.csv", header, (prompt, target)))[0] == [{"src": prompt, "tgt": target}]


def test_parts_of_an_answer_hold_its_thought_its_text_and_its_calls(read):
    parts = [
        {"type": "reasoning", "value": "Ask."},
        {"type": "text", "value": "One "},
        {"type": "output_text", "text": "moment."},
        {"type": "tool_call", "value": '{"name": "tide", "arguments": {"port": "Hull"}}'},
    ]
    ((row,), _) = read([{"messages": turns("a", parts)}])
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
    answer = {"role": "assistant", "content": "One moment.", "reasoning_content": "Ask.", "tool_calls": [call]}
    assert row["messages"][1] == answer


@pytest.mark.parametrize(
    ("row", "src"),
    [
        ({"instruction": "a", "context": "c", "response": "b", "category": "closed_qa"}, "a\n\nc"),
        ({"instruction": "a", "context": "", "response": "b", "category": "open_qa"}, "a"),
        ({"Instruction": "a", "Input": "c", "Response": "b"}, "a\n\nc"),
        ({"instruction": "a", "response": "b", "text": "a b"}, "a"),
        ({"question": "a", "answer": "b"}, "a"),
        ({"question": "a", "context": "c", "answer": "b"}, "a\n\nc"),
        ({"content": "a", "summary": "b"}, "a"),
        ({"src": "a", "tgt": "b", "question": "x", "answer": "y"}, "a"),
        ({"instruction": "a", "output": "b", "response": "y"}, "a"),
    ],
    ids=str,
)
def test_usual_columns_are_found_by_name_in_train_and_test(read, row, src, tmp_path):
    assert read([row]) == ([{"src": src, "tgt": "b"}], "")
    test = write_rows(tmp_path / "data/test.jsonl", [row])
    assert read(test.parent)[0] == [{"src": src, "tgt": "b"}]
    write_rows(test, [{name: value for name, value in row.items() if value != "b"}])
    assert read(test.parent)[0][0]["src"] == src
