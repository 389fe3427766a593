"""Each shape of preference data as the trainer gets it, and what is cut or left out."""

import csv
import json

import pytest

from paddle_trainers.cli.main import main
from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.build import build_splits
from paddle_trainers.data.preferences.builder import PreferenceBuilder
from paddle_trainers.data.preferences.dataset import PreferenceDataset
from paddle_trainers.errors import UserError
from tests.data.support import TEMPLATE, byte_tokenizer, turns, write_rows

PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
ANSWERS = {"chosen": "good", "rejected": "bad"}
ASKED = "<|open|>user:Q<|close|>;<|open|>assistant:"
EARLIER = "<|open|>user:A<|close|>;<|open|>assistant:B<|close|>;"
SYSTEM = "<|open|>system:S<|close|>;"


def answer(text):
    return [{"role": "assistant", "content": text}]


def sharegpt(role, text):
    return {"from": role, "value": text}


def items(path, rows, task="dpo", template=None, max_pair_length=None, **keys):
    """With their tokens as text."""
    tokenizer = byte_tokenizer(template)
    settings = DataSettings(dataset_name_or_path=str(write_rows(path, rows) if rows else path), **keys)
    split = build_splits(PreferenceBuilder(settings, tokenizer, task, max_pair_length), ["train"], 0)["train"]
    dataset = PreferenceDataset(split.store, split.rows, ())
    return [
        [tokenizer.decode(value, True) if name.endswith("_ids") else value for name, value in dataset[index].items()]
        for index in range(len(dataset))
    ]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.jsonl"


PAIRS = {
    "texts": (PAIR, ASKED),
    "messages": (
        {"prompt": turns("A", "B", "Q"), "chosen": answer("good"), "rejected": answer("bad")},
        EARLIER + ASKED,
    ),
    "implied": ({"chosen": turns("A", "B", "Q", "good"), "rejected": turns("A", "B", "Q", "bad")}, EARLIER + ASKED),
    "UltraFeedback": ({"prompt": "Q", "chosen": turns("Q", "good"), "rejected": turns("Q", "bad")}, ASKED),
    "answers that go on from the prompt": (
        {"prompt": turns("A"), "chosen": turns("A", "B", "Q", "good")[1:], "rejected": turns("A", "B", "Q", "bad")[1:]},
        EARLIER + ASKED,
    ),
    "PaddleNLP": ({"src": ["Q"], "tgt": [], "response": ["bad", "good"], "sort": [1, 2]}, ASKED),
    "PaddleNLP's turns": (
        {"src": ["A", "Q"], "tgt": ["B"], "response": ["good", "bad"], "sort": [1, 0]},
        EARLIER + ASKED,
    ),
    "Alpaca": ({"instruction": "Q", "input": "", "history": [["A", "B"]], **ANSWERS}, EARLIER + ASKED),
    "Orca": ({"system": "S", "question": "Q", **ANSWERS}, SYSTEM + ASKED),
    "ShareGPT": (
        {
            "conversations": [sharegpt("human", "Q")],
            "chosen": sharegpt("gpt", "good"),
            "rejected": sharegpt("gpt", "bad"),
        },
        ASKED,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_is_read_and_reads_back_from_inspect(name, path, capsys):
    row, prompt = PAIRS[name]
    wanted = [[prompt, "good<|close|>", "bad<|close|>"]]
    assert items(path, [row], template=TEMPLATE) == wanted
    capsys.readouterr()
    assert main(["inspect", str(path), "--json"]) == 0
    printed = capsys.readouterr()
    assert "task=dpo" in printed.err
    assert items(path, [json.loads(printed.out)], template=TEMPLATE) == wanted


def test_texts_need_no_template_and_an_implied_prompt_gets_none(path):
    assert items(path, [PAIR]) == [["Q", "good</s>", "bad</s>"]]
    whole_texts = {"chosen": "Human: Q Bot: gold", "rejected": "Human: Q Bot: gone"}
    assert items(path, [whole_texts], template=TEMPLATE) == [["Human: Q Bot:", " gold</s>", " gone</s>"]]


def test_a_prompt_that_whole_conversations_lack_is_named(path, capsys):
    row, prompt = PAIRS["UltraFeedback"]
    found = items(path, [row, {**row, "prompt": turns("Q", system="S")}], template=TEMPLATE)
    assert [item[0] for item in found] == [prompt, prompt]
    assert "in 1 row, 'chosen' and 'rejected' are whole conversations, so what 'prompt' adds" in capsys.readouterr().err


def test_a_table_is_read_by_the_users_columns(tmp_path):
    (tmp_path / "train.csv").write_text("ask,better,worse\nQ,good,bad\n")
    columns = {"prompt": "ask", "chosen": "better", "rejected": "worse"}
    assert items(tmp_path / "train.csv", None, columns=columns, prompt_template="{src}?") == [
        ["Q?", "good</s>", "bad</s>"]
    ]


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize("name", ["messages", "implied", "ShareGPT"])
def test_a_table_may_spell_turns(name, spell, tmp_path):
    row, prompt = PAIRS[name]
    with (tmp_path / "train.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([list(row), list(map(spell, row.values()))])
    assert items(tmp_path / "train.csv", None, template=TEMPLATE) == [[prompt, "good<|close|>", "bad<|close|>"]]


@pytest.mark.parametrize(
    "rows",
    [
        [PAIR],
        [{"prompt": "Q", "completion": "good", "label": True}, {"prompt": "Q", "completion": "bad", "label": False}],
        [{"src": ["Q"], "tgt": [], "response": [text], "sort": [mark]} for text, mark in (("good", 1), ("bad", 0))],
        [{"instruction": "Q", "output": text, "kto_tag": mark} for text, mark in (("good", True), ("bad", False))],
        [{"messages": turns("Q", text), "label": mark} for text, mark in (("good", True), ("bad", False))],
    ],
    ids=["a pair", "TRL", "PaddleNLP", "Alpaca", "messages"],
)
def test_kto_gets_each_answer_with_its_label_and_anothers_answer(rows, path, capsys):
    good, bad = "good<|close|>", "bad<|close|>"
    assert items(path, rows, "kto", TEMPLATE) == [[ASKED, good, bad, 1], [ASKED, bad, good, 0]]
    printed = capsys.readouterr()
    assert not printed.err and "unused" not in printed.out


def test_a_long_pair_keeps_one_prompt(path):
    row = {"prompt": "0123456789", "chosen": "a" * 20, "rejected": "b" * 9}
    assert items(path, [row], src_length=4, max_length=16) == [["6789", "a" * 12, "b" * 9 + "</s>"]]
    assert items(path, [row], src_length=4, max_pair_length=16) == [["6789", "a" * 8, "b" * 4]]
    chat = {"prompt": turns("A", "B", "Q"), "chosen": "good", "rejected": "b" * 20}
    assert items(path, [chat], template=TEMPLATE, max_length=45) == [[ASKED, "good<|close|>", "b" * 20 + "<|close|>"]]


def test_equal_answers_are_counted_and_left_out_also_from_the_cache(path, capsys, monkeypatch):
    rows = [PAIR, {**PAIR, "rejected": "good"}, *[{**PAIR, "chosen": "long and good", "rejected": "long and bad"}] * 2]
    for _ in range(2):
        monkeypatch.setattr("paddle_trainers.console._noticed", set())
        assert items(path, rows, max_length=8) == [["Q", "good</s>", "bad</s>"]]
        notices = capsys.readouterr().err
        assert "in 1 row, the two answers are equal" in notices
        assert "left out 2 pairs whose answers are equal once cut" in notices


@pytest.mark.parametrize(("task", "limit"), [("dpo", {"max_pair_length": 14}), ("kto", {"max_length": 8})])
def test_a_pair_that_is_cut_before_its_answers_differ_is_left_out(task, limit, path, capsys):
    alike = {**PAIR, "chosen": "long and " + "good" * 3, "rejected": "long and bad"}
    found = items(path, [PAIR, alike], task, **limit)
    assert {answer for item in found for answer in item[1:3]} == {"good</s>", "bad</s>"}
    assert "left out 1 pair whose answers are equal once cut" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({**PAIR, "rejected": " "}, "field 'rejected' is empty"),
        ({**PAIR, "rejected": "good"}, "In every pair"),
        ({"ask": "Q", **ANSWERS}, "do not begin with the same prompt"),
        ({"system": "S", "chosen": "Q: good", "rejected": "Q: bad"}, "'system' would be left out"),
        ({"chosen": turns("A", "good"), "rejected": turns("B", "bad")}, "must be the same conversation"),
        ({**PAIR, "prompt": turns("A", "B")}, "must end with a turn of the user"),
        ({"src": ["Q"], "response": ["a", "b"], "sort": [1, 1]}, "two different numbers"),
        ({"src": ["A", "Q"], "tgt": [], "response": ["a", "b"], "sort": [1, 0]}, "must have 1 earlier answer"),
        ({"src": ["Q"], "response": ["a"], "sort": [1]}, "set task=kto"),
        ({"prompt": "Q", "completion": "a", "label": True}, "set task=kto"),
    ],
)
def test_a_bad_row_is_named(row, message, path):
    with pytest.raises(UserError, match=message) as refused:
        items(path, [row])
    assert "train.jsonl" in str(refused.value)


def test_inspect_shows_what_is_scored(path, tiny_llama, capsys):
    assert main(["inspect", str(write_rows(path, [PAIR])), "--model", str(tiny_llama)]) == 0
    assert "in [[ ]]: Q\n    chosen: [[good</s>]]\n    rejected: [[bad</s>]]" in capsys.readouterr().out


def test_inspect_names_the_fault_of_a_file_without_a_usable_pair(path, capsys):
    assert main(["inspect", str(write_rows(path, [{"ask": "Q", "system": "S", **ANSWERS}]))]) == 2
    assert "line 1: fields 'chosen' and 'rejected' do not begin with the same prompt" in capsys.readouterr().err
