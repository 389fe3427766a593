import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_trainers.cli.main import main
from paddle_trainers.data.text import shapes
from paddle_trainers.data.text.conversation import from_rounds
from tests import tiny_seq2seq, tiny_tasks
from tests.data.support import TEMPLATE, byte_tokenizer, turns, write_rows


@pytest.fixture
def inspect(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_CACHE", str(tmp_path / "cache"))
    return lambda *args: (main(["inspect", *map(str, args)]), *capsys.readouterr())


def test_it_shows_format_counts_and_lengths(inspect, tmp_path):
    (tmp_path / "a.csv").write_text("Question;Answer;id\nab;c;1\nab;c;2\n\x1b[2Jabcdef;c;3\n", encoding="utf-16")
    (tmp_path / "run.yaml").write_text("columns: {src: question, tgt: answer}\nlearning_rate: 3e-5")
    status, out, _ = inspect(tmp_path / "a.csv", "--columns", "src=question,tgt=answer")
    assert (
        status == 0 and "3 rows" in out and "CSV with semicolons in utf-16, shape src/tgt, unused columns 'id'" in out
    )
    assert "least 3, median 3, most 11" in out and "\x1b" not in out
    assert [line.split()[3] for line in out.splitlines() if " to " in line] == ["2", "0", "0", "0", "1"]
    assert inspect(tmp_path / "a.csv", "--config", tmp_path / "run.yaml")[1] == out


def test_with_a_model_it_marks_trained_tokens_and_cuts(inspect, tmp_path):
    byte_tokenizer(TEMPLATE).save_pretrained(tmp_path / "model")
    path = write_rows(tmp_path / "a.json", [{"src": "a", "tgt": "b"}, {"src": "a", "tgt": "b" * 99}])
    status, out, _ = inspect(path, "--model", tmp_path / "model", "--max_length", 50)
    assert status == 0 and "assistant:[[b<|close|>]];" in out and "1 row truncated: 1 lost the end of the target" in out
    assert "least 23, median 72, most 121" in out
    assert "needs --model" in inspect(path, "--max_length", 50)[2]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_bad_row_fails_as_in_training(inspect, tmp_path, flags):
    path = write_rows(tmp_path / "a.json", [{"src": "a", "tgt": "b"}, {"src": "a", "tgt": "b"}, {"src": "a"}])
    status, out, err = inspect(path, *flags)
    assert (status, out) == (2, "") and f"{path}, line 3: field 'tgt'" in err
    assert inspect(path, "--skip_bad_rows", *flags)[0] == 0


def test_json_rows_survive_an_ascii_terminal(tmp_path):
    rows = [{"instruction": "é", "output": 7}, {"instruction": "c", "output": "天", "history": [["a", "b"]]}]
    command = [sys.executable, "-m", "paddle_trainers", "inspect", write_rows(tmp_path / "a.json", rows), "--json"]
    out = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert list(map(json.loads, out.splitlines())) == [{"src": "é", "tgt": "7"}, {"messages": turns(*"abc天")}]


@pytest.mark.parametrize(
    ("sample", "task"),
    [("banking77", "classification"), ("stsb", "embedding"), ("xquad_en", "span_qa"), ("xquad_rerank", "reranker")],
)
def test_it_reads_each_shipped_sample_of_labelled_rows(inspect, sample, task):
    folder = Path(__file__).parents[2] / "llm/data" / sample
    status, out, err = inspect(folder)
    assert status == 0
    assert f"task={task}" in err
    assert out.startswith("train: ")
    assert inspect(folder, "--task", task) == (0, out, "")


def test_labelled_rows_are_shown_in_the_models_tokens(inspect, tmp_path):
    model = tiny_tasks.write_encoder(tmp_path / "bert")
    path = write_rows(tmp_path / "a.jsonl", [{"text": "red", "label": "warm"}, {"text": "blue", "label": "cold"}])
    status, out, _ = inspect(path, "--model", model, "--task", "classification")
    assert status == 0
    assert 'row 2, label "cold":' in out
    assert "least 3, median 3, most 3" in out


def test_a_lora_run_is_read_as_its_base_model_is(inspect, tmp_path):
    base = tiny_seq2seq.write_model(tmp_path / "t5", "t5")
    run = tmp_path / "run"
    run.mkdir()
    (run / "lora_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    path = write_rows(tmp_path / "a.jsonl", [{"src": "one two three four five six", "tgt": "seven"}])
    shown = inspect(path, "--model", base, "--src_length", 4)
    assert shown[0] == 0
    assert inspect(path, "--model", run, "--src_length", 4) == shown


def test_a_new_shape_is_one_converter(inspect, tmp_path):
    def question_reply(row):
        return from_rounds([(row.text("question"), row.target("reply"))])

    path = write_rows(tmp_path / "a.jsonl", [{"question": "a", "reply": "b"}])
    assert inspect(path, "--json")[0] == 2
    shape = shapes.TextShape("question/reply", question_reply, inputs=("question",), target="reply")
    shapes.SHAPES.append(shape)
    try:
        assert inspect(path, "--json") == (0, '{"src": "a", "tgt": "b"}\n', "")
    finally:
        shapes.SHAPES.remove(shape)


@pytest.mark.parametrize("with_model", [False, True])
def test_a_mix_is_shown_source_by_source_with_its_shares(inspect, tmp_path, with_model):
    byte_tokenizer().save_pretrained(tmp_path / "model")
    flags = ["--model", tmp_path / "model"] if with_model else []
    first = write_rows(tmp_path / "a.jsonl", [{"src": "one", "tgt": "x"}])
    second = write_rows(tmp_path / "b.jsonl", [{"src": "two", "tgt": "y"}])
    status, out, _ = inspect(f"{first}=3", second, *flags)
    assert status == 0 and "train (a): 1 row" in out and "train (b): 1 row" in out and "two" in out
    assert "4 rows an epoch: a 75.0% (its rows x 3), b 25.0% (its rows x 1)" in out
    assert inspect(f"{first}=3", *flags) == inspect(first, *flags)


def test_a_source_of_the_config_has_its_own_columns_and_flags_win(inspect, tmp_path):
    first = write_rows(tmp_path / "a.jsonl", [{"ask": "one", "reply": "x"}])
    second = write_rows(tmp_path / "b.jsonl", [{"src": "two", "tgt": "y"}])
    sources = [{"path": str(first), "columns": {"src": "ask", "tgt": "reply"}}, str(second)]
    config = tmp_path / "mix.json"
    config.write_text(json.dumps({"dataset_name_or_path": sources}))

    def rows(*words):
        return [json.loads(line) for line in inspect(*words, "--config", config, "--json")[1].splitlines()]

    assert rows() == [{"src": "one", "tgt": "x"}, {"src": "two", "tgt": "y"}]
    assert rows(first) == [{"src": "one", "tgt": "x"}]
    assert rows(first, "--columns", "src=reply,tgt=ask") == [{"src": "x", "tgt": "one"}]
    status, _, err = inspect()
    assert status == 2 and "Give a FILE" in err
