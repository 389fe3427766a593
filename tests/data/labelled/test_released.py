"""A checkpoint of release 0.1.0 resumes on a table whose cells now read otherwise."""

import json

import openpyxl

from tests import runs, tiny_tasks
from tests.faults import stop_at

# A value, its format, and what that release read.
CELLS = [(2.5, "0", "2"), (0.125, "0%", "12%"), (3.5, '"$"0.00', "3.5"), (7, "000", "007")]


def write_workbook(path, cells):
    book = openpyxl.Workbook()
    book.active.append(["text", "label"])
    for number, (value, code, _) in enumerate(cells, 2):
        book.active.append([value, "ab"[number % 2]])
        book.active.cell(number, 1).number_format = code
    book.save(path)
    return path


def test_the_same_workbook_resumes_with_a_notice_and_another_does_not(job, tmp_path, capsys):
    del job["tgt_length"]
    job |= {"task": "classification", "model_name_or_path": tiny_tasks.write_encoder(tmp_path / "bert")}
    rows = [f"{text},{'ab'[number % 2]}\n" for number, (_, _, text) in enumerate(CELLS)]
    (tmp_path / "as_it_was_read.csv").write_text("text,label\n" + "".join(rows))
    stop_at(1, job, dataset_name_or_path=tmp_path / "as_it_was_read.csv")
    path = job["output_dir"] / "checkpoint-1/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["data_rules"]
    path.write_text(json.dumps(manifest))

    runs.finetune(job, status=2, dataset_name_or_path=write_workbook(tmp_path / "other.xlsx", CELLS[::-1]))
    assert "seems to have changed" in capsys.readouterr().err
    run = runs.finetune(job, dataset_name_or_path=write_workbook(tmp_path / "same.xlsx", CELLS))
    assert "The run began under release 0.1.0" in capsys.readouterr().err
    assert runs.curve(run, "loss", "step")[1::2] == [1, 2]
