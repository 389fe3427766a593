"""report.html of a run from Python."""

import pytest

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.reports import report
from paddle_trainers.bench.reports.scores import final_results
from paddle_trainers.callbacks import UploaderCallback
from paddle_trainers.errors import UserError
from tests import tiny
from tests.runs import finetune
from tests.trainers.support import make_trainer

ROWS = tiny.token_rows([3, 5, 4, 6])


@pytest.fixture
def written(monkeypatch):
    """The path of each report that was written."""
    paths = []
    write_text = report.write_text

    def noting(path, text):
        paths.append(path)
        write_text(path, text)

    monkeypatch.setattr(report, "write_text", noting)
    return paths


def test_training_writes_it_once_before_an_upload_and_later_scores_join_it(tiny_llama, tmp_path, written):
    run = tmp_path / "run"
    trainer, _ = make_trainer(tiny_llama, run, ROWS, max_steps=3, evaluation_strategy="steps", eval_steps=2)
    trainer.add_callback(UploaderCallback(str(tmp_path / "copy"), str(run)))
    trainer.train()
    assert written == [run / "report.html"]
    page = (tmp_path / "copy/report.html").read_text()
    assert "Tokens per second" in page
    assert "eval_loss" not in page  # that of step 2 is not the final weights'
    assert final_results(run) == {}

    loss = trainer.evaluate()["eval_loss"]
    trainer.predict(ROWS[:2])
    page = (run / "report.html").read_text()
    assert f"<b>{format_number(loss)}</b><small>eval loss" in page
    assert "test_loss" in page
    assert final_results(run)["eval_loss"] == loss

    (run / "generated_output.json").write_text('{"src": "of earlier weights", "output": "a", "tgt": "a"}\n')
    trainer.train()
    page = (run / "report.html").read_text()
    assert "test_loss" not in page
    assert "of earlier weights" not in page


def test_a_command_writes_it_once_and_a_trainer_that_only_evaluates_leaves_it(job, tiny_llama, written):
    run = finetune(job, max_steps=1, do_eval=True, do_predict=True)
    make_trainer(tiny_llama, run, ROWS)[0].evaluate()
    assert written == [run / "report.html"]


def test_a_users_own_page_stays(tiny_llama, tmp_path, capsys):
    (tmp_path / "report.html").write_text("mine")
    make_trainer(tiny_llama, tmp_path, ROWS, max_steps=1)[0].train()
    assert (tmp_path / "report.html").read_text() == "mine"
    assert "is not from a run" in capsys.readouterr().err


def test_a_report_that_cannot_be_written_does_not_cost_the_training(tiny_llama, tmp_path, capsys, monkeypatch):
    def refuse(path, text):
        raise UserError("No space left on device.")

    monkeypatch.setattr(report, "write_text", refuse)
    assert make_trainer(tiny_llama, tmp_path, ROWS, max_steps=1)[0].train().global_step == 1
    assert "report.html was not written. No space" in capsys.readouterr().err
