import csv
import json
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from paddle_trainers.cli.main import main
from paddle_trainers.metrics import compute_metrics

ROWS = [
    {"output": "The Mill is a pub by the river.", "tgt": "the mill is a pub near the river."},
    {"output": "今天天气很好", "tgt": "unused", "references": ["今天天气不好", 'It is "fine", today']},
    {"output": "", "tgt": "An empty output stays in the mean."},
    {"output": 42, "tgt": 42},
]


def expected(tokenizer="auto", lowercase=False):
    preds, targets = ([str(row[key]) for row in ROWS] for key in ("output", "tgt"))
    settings = {"tokenizer": tokenizer, "lowercase": lowercase}
    scores = compute_metrics(preds, targets, references=[row.get("references") for row in ROWS], **settings)
    return scores | settings | {"rows": len(ROWS)}


def write_rows(tmp_path, rows):
    path = tmp_path / "generated_output.json"
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [([], {}), (["--lowercase"], {"lowercase": True}), (["--tokenizer", "legacy"], {"tokenizer": "legacy"})],
)
def test_saved_predictions_give_the_same_numbers_and_name_the_settings(tmp_path, capsys, flags, settings):
    assert main(["score", write_rows(tmp_path, ROWS), *flags]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out), err) == (expected(**settings), "")


def test_a_table_gives_the_same_numbers(tmp_path, capsys):
    with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8") as file:
        cells = [
            [row["output"], row["tgt"], json.dumps(row["references"]) if "references" in row else ""] for row in ROWS
        ]
        csv.writer(file).writerows([["Output", "TGT", "references"], *cells])
    assert main(["score", str(tmp_path / "rows.csv")]) == 0
    assert json.loads(capsys.readouterr().out) == expected()


def test_a_number_is_scored_as_it_is_spelled(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text('{"output": "1.50", "tgt": 1.50}')
    assert main(["score", str(tmp_path / "rows.jsonl")]) == 0
    assert json.loads(capsys.readouterr().out)["rouge1"] == 1


@pytest.mark.parametrize("container", [list, np.array])
def test_lists_that_pandas_wrote_are_lists(tmp_path, capsys, container):
    rows = [{"output": text, "references": container(["it's an inn", text])} for text in ("a b c d", 'a "pub" by it')]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv")
    assert main(["score", str(tmp_path / "rows.csv")]) == 0
    assert json.loads(capsys.readouterr().out)["bleu4"] == 1


def test_a_workbooks_empty_last_cell_is_an_empty_output(tmp_path, capsys):
    book = openpyxl.Workbook()
    for row in (["tgt", "Model answer"], ["a b", "a b"], ["c d"]):
        book.active.append(row)
    book.create_sheet("older").append(["tgt", "Model answer"])
    book.save(tmp_path / "rows.xlsx")
    assert (
        main(["score", str(tmp_path / "rows.xlsx"), "--columns", "output=Model answer", "--data_sheet", "Sheet"]) == 0
    )
    assert json.loads(capsys.readouterr().out).items() >= {"rouge1": 0.5, "rows": 2}.items()


def test_data_encoding_decides(tmp_path, capsys):
    (tmp_path / "rows.csv").write_bytes("output,tgt\nÇ,ç\n".encode("cp850"))
    assert main(["score", str(tmp_path / "rows.csv"), "--data_encoding", "cp850"]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out)["rouge1"], err) == (1, "")


def test_a_reference_can_stand_for_the_target(tmp_path, capsys):
    assert main(["score", write_rows(tmp_path, [{"output": "a b c d", "references": "a b c d"}])]) == 0
    assert json.loads(capsys.readouterr().out)["bleu4"] == 1


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (
            [ROWS[0], {"prediction": "a", "tgt": "a"}],
            [],
            "line 2: there is no field 'output'; the row has 'prediction'",
        ),
        ([ROWS[0], {"output": "a"}], [], "line 2: there is no field 'tgt'"),
        ([ROWS[0], {"output": None, "tgt": "a"}], [], "line 2: field 'output' is missing or null"),
        ([ROWS[0], {"output": "a", "references": [["a"]]}], [], "line 2: field 'references' must be text"),
        ([ROWS[0], {"output": "a", "references": "['a', 'b'"}], [], "line 2: field 'references': not valid JSON"),
        (ROWS, ["--columns", "outptu=a"], "Did you mean 'output'"),
        ([], [], "generated_output.json has no rows"),
        (ROWS, ["--tokenizer", "aut"], "Did you mean 'auto'"),
    ],
)
def test_bad_input_gets_one_message_and_no_scores(tmp_path, capsys, rows, flags, message):
    assert main(["score", write_rows(tmp_path, rows), *flags]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert message in err


def test_a_missing_file_is_named(tmp_path, capsys):
    assert main(["score", str(tmp_path / "absent.json")]) == 2
    assert "absent.json" in capsys.readouterr().err


@pytest.mark.parametrize("tokenizer", ["auto", "legacy"])
def test_no_slow_library_is_imported(tmp_path, tokenizer):
    command = [
        "-X",
        "importtime",
        "-m",
        "paddle_trainers",
        "score",
        write_rows(tmp_path, ROWS),
        "--tokenizer",
        tokenizer,
    ]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "sacrebleu" in imported
    assert not imported & {"paddle", "paddlenlp", "nltk", "scipy", "sklearn", "pandas"}


@pytest.mark.parametrize(
    ("column", "output", "flags"),
    [
        ("tgt", "a b", []),
        ("references", "['a', 'b']", []),
        ("references", "a b", ["--columns", "tgt=references"]),
    ],
)
def test_an_answer_that_looks_like_a_list_is_one_text(tmp_path, capsys, column, output, flags):
    path = tmp_path / "scored.csv"
    pd.DataFrame([{"output": output, column: "['a', 'b']"}]).to_csv(path, index=False)
    assert main(["score", str(path), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["rouge1"] == 1
