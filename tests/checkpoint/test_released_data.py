"""A checkpoint of release 0.1.0 resumes on unchanged data, also where no replay gives its tokens."""

import csv
import hashlib
import json
import os
import time

import pytest

from tests import tiny_tasks
from tests.data.support import turns, write_rows
from tests.faults import stop_at
from tests.runs import curve, finetune

ROWS = [{"src": f"q{number}", "tgt": "a"} for number in range(8)]


def as_released(checkpoint, **identity):
    path = checkpoint / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["data_rules"]
    manifest["run"] |= identity
    path.write_text(json.dumps(manifest))


def unset_problem_type(checkpoint):
    path = checkpoint / "training_args.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"problem_type": None}))
    files = json.loads((checkpoint / "manifest.json").read_text())
    files["files"][path.name] = {"bytes": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    (checkpoint / "manifest.json").write_text(json.dumps(files))


def write_table(path, rows):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    return path


def set_age(path, seconds):
    moment = time.time() - seconds
    os.utime(path, (moment, moment))


@pytest.fixture
def data(job, tmp_path):
    """That of a stopped run of the release, whose tokens are beyond any replay."""
    job["dataset_name_or_path"] = write_rows(tmp_path / "rows.jsonl", ROWS)
    stop_at(1, job)
    as_released(job["output_dir"] / "checkpoint-1", train_data="0" * 64)
    return job["dataset_name_or_path"]


def test_untouched_data_resumes_with_a_notice(job, data, capsys):
    assert curve(finetune(job), "loss", "step")[1::2] == [1, 2, 3, 4]
    assert "By the files' times its data is the same" in capsys.readouterr().err


def test_other_settings_or_rows_are_refused_though_the_file_is_old(job, data, capsys):
    finetune(job, prompt_template="Q: {src}", status=2)
    assert "prompt_template was" in capsys.readouterr().err
    set_age(write_rows(data, ROWS[1:]), 3600)
    finetune(job, status=2)
    assert "train_rows was 8 and is now 7" in capsys.readouterr().err


def test_a_newer_file_is_refused_until_the_user_vouches_for_it(job, data, capsys):
    set_age(data, -60)
    set_age(job["output_dir"] / "checkpoint-1/manifest.json", -120)  # as if the run had been copied since
    finetune(job, status=2)
    refusal = capsys.readouterr().err
    assert f"{data} was written after the run began" in refusal and "set data_is_unchanged" in refusal
    assert curve(finetune(job, data_is_unchanged=True), "loss", "step")[1::2] == [1, 2, 3, 4]
    finetune(job)
    assert "is finished" in capsys.readouterr().out


def test_cells_that_now_need_a_template_are_recognised_in_any_file(job, tmp_path, capsys):
    cells = [json.dumps([turn]) for turn in turns("a", "b")]
    as_text = write_rows(tmp_path / "as_it_was_read.jsonl", [{"src": cells[0], "tgt": cells[1]}] * 4)
    stop_at(1, job, dataset_name_or_path=as_text)
    as_released(job["output_dir"] / "checkpoint-1")
    finetune(job, dataset_name_or_path=write_table(tmp_path / "rows.csv", [["prompt", "completion"], *[cells] * 4]))
    assert "Its data is the same" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "problem"), [(["4,5", "3,5"], "single_label"), (["1.1", "1.10"], "regression")], ids=["comma", "codes"]
)
def test_labels_that_are_now_doubtful_keep_their_problem(job, tmp_path, labels, problem):
    del job["tgt_length"]
    table = write_table(tmp_path / "rows.csv", [["text", "label"], *zip("abcd", labels * 2, strict=True)])
    model = tiny_tasks.write_encoder(tmp_path / "bert")
    job |= {"task": "classification", "model_name_or_path": model, "dataset_name_or_path": table}
    stop_at(1, job, problem_type=problem)
    checkpoint = job["output_dir"] / "checkpoint-1"
    as_released(checkpoint)
    unset_problem_type(checkpoint)
    for _ in range(2):
        run = finetune(job)
    assert json.loads((run / "training_args.json").read_text())["problem_type"] == problem
