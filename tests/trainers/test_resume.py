import json
import signal
from unittest import mock

import pytest

from paddle_trainers import LlamaTrainer
from paddle_trainers.checkpoint.manifest import checkpoint_steps, verify
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.tasks.text_outputs import TextScorer
from tests import tiny
from tests.faults import assert_same_run, crash_at, during_step, stop_at
from tests.runs import curve, finetune, results, weight_gap

RANDOM = {
    "full": {"neftune": True},
    "lora": {"lora": True, "lora_dropout": 0.2},
    "stock path, adafactor": {"lora": True, "lora_dropout": 0.2, "fast_path": False, "adafactor": True},
}


@pytest.fixture
def rows_read(monkeypatch):
    """By the training loop. The memory estimate reads a sample before that."""
    read = []
    get_item = TokenDataset.__getitem__
    train = LlamaTrainer.train

    def noted_item(data, index):
        read.append(index)
        return get_item(data, index)

    def noted_train(trainer, *args, **kwargs):
        with mock.patch.object(TokenDataset, "__getitem__", noted_item):
            return train(trainer, *args, **kwargs)

    monkeypatch.setattr(LlamaTrainer, "train", noted_train)
    return read


@pytest.mark.parametrize("kind", RANDOM)
def test_a_run_stopped_mid_epoch_and_at_its_end_equals_the_unbroken_one(job, tmp_path, rows_read, kind):
    """11 rows at 3 a step make epochs of 4 steps."""
    job |= {**RANDOM[kind], "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "warmup_steps": 2}
    unbroken = finetune(job, output_dir=tmp_path / "unbroken")
    order = rows_read.copy()
    rows_read.clear()
    for step in (2, 4, 7):
        stop_at(step, job)
    resumed = finetune(job)
    assert checkpoint_steps(resumed) == [2, 4, 7]
    assert_same_run(unbroken, resumed)
    assert results(resumed)["train_loss"] == results(unbroken)["train_loss"]
    assert rows_read == order and len(order) == 22
    quiet = finetune(job, output_dir=tmp_path / "quiet", neftune=False, lora_dropout=0)
    assert weight_gap(unbroken, quiet) > 0


def test_after_a_crash_each_step_and_evaluation_is_logged_once(job, tmp_path):
    """The checkpoint falls inside a logging window."""
    job |= {"logging_steps": 2, "save_steps": 3, "evaluation_strategy": "epoch", "eval_on_start": True}
    unbroken = finetune(job, output_dir=tmp_path / "unbroken")
    crash_at(6, job)
    with (job["output_dir"] / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "lo')
    resumed = finetune(job)
    assert curve(resumed, "loss", "step")[1::2] == [2, 4, 6]
    assert curve(resumed, "eval_loss", "step")[1::2] == [0, 3, 6]
    assert_same_run(unbroken, resumed)


def test_a_finished_run_takes_no_further_step_unless_given_more(job, tmp_path, rows_read, capsys):
    job |= {"max_steps": 4, "save_steps": 2, "lr_scheduler": "constant"}
    run = finetune(job)
    before = verify(run)["files"]["model.safetensors"]
    rows_read.clear()
    assert verify(finetune(job))["files"]["model.safetensors"] == before and not rows_read
    assert "notice" not in capsys.readouterr().err
    finetune(job, max_steps=6)
    assert "max_steps was 4 and is now 6" in capsys.readouterr().err
    assert_same_run(run, finetune(job, max_steps=6, output_dir=tmp_path / "unbroken"))


def test_ctrl_c_saves_and_a_second_one_does_not_wait(job, capsys):
    handler = signal.getsignal(signal.SIGINT)
    with during_step(2, lambda: signal.raise_signal(signal.SIGINT)):
        run = finetune(job, status=130, save_strategy="no", overwrite_output_dir=True)
    assert "after step 2. Run the same command again without overwrite_output_dir" in capsys.readouterr().out
    with during_step(4, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]):
        finetune(job, status=130)
    assert checkpoint_steps(run) == [2]
    assert signal.getsignal(signal.SIGINT) is handler


def test_changed_data_or_model_is_refused_by_name(job, tmp_path, capsys):
    stop_at(2, job)
    edited = [{**row, "tgt": "new"} if number == 5 else row for number, row in enumerate(tiny.text_rows(11))]
    changes = {
        "train_rows was 11 and is now 12": {"dataset_name_or_path": tiny.write_data(tmp_path / "more", train=12)},
        "train_data was": {"dataset_name_or_path": tiny.write_data(tmp_path / "edited", train=edited)},
        "model_starting_weights was": {"model_name_or_path": tiny.write_model(tmp_path / "other", seed=1)},
        "rope_theta was 1000.0 and is now 9.0": {
            "model_name_or_path": tiny.write_model(tmp_path / "r", rope_theta=9.0)
        },
        "layers was 2 and is now 1": {"model_name_or_path": tiny.write_model(tmp_path / "s", num_hidden_layers=1)},
        "lora was 'off'": {"lora": True},
        "global_batch_size was 4 and is now 2": {"gradient_accumulation_steps": 1},
        "seed was 42 and is now 1": {"seed": 1},
    }
    log = (job["output_dir"] / "metrics.jsonl").read_text()
    for named, change in changes.items():
        finetune(job, status=2, **change)
        assert named in capsys.readouterr().err
    assert (job["output_dir"] / "metrics.jsonl").read_text() == log
    moved = {"dataset_name_or_path": tiny.write_data(tmp_path / "d"), "model_name_or_path": tiny.write_model(tmp_path)}
    finetune(job, **moved, per_device_train_batch_size=4, gradient_accumulation_steps=1)
    assert "Resuming from" in capsys.readouterr().out


def test_a_result_is_replaced_only_when_asked(job, tmp_path, capsys):
    run = finetune(job, save_strategy="no", lora=True)
    stop_at(2, job, output_dir=tmp_path / "other")
    for change in ({}, {"resume_from_checkpoint": tmp_path / "other" / "checkpoint-2"}):
        finetune(job, status=2, **change)
        assert "holds the result of another run" in capsys.readouterr().err
    finetune(job, status=2, model_name_or_path=run)
    assert "would replace the model that it starts from" in capsys.readouterr().err
    finetune(job, overwrite_output_dir=True)
    assert "model.safetensors" in verify(run)["files"] and not (run / "lora_config.json").exists()


def test_early_stopping_on_rouge_keeps_its_patience_and_its_best_across_a_resume(job, tmp_path, capsys, caplog):
    job |= {"evaluation_strategy": "steps", "eval_steps": 1, "eval_with_do_generation": True, "save_total_limit": 1}
    job |= {"metric_for_best_model": "rouge1", "early_stopping_patience": 3, "save_steps": 1, "do_predict": True}
    scripted = iter([0.1, 0.5, 0.4, 0.5, 0.2, 0.5, 0.3])  # five steps, then the best weights on dev and test
    with mock.patch.object(TextScorer, "result", lambda scorer: {"rouge1": next(scripted)}):
        stop_at(4, job)
        run = finetune(job)
    assert curve(run, "loss", "step")[1::2] == [1, 2, 3, 4, 5]
    assert checkpoint_steps(run) == [2, 5] and results(run)["best_step"] == 2
    assert weight_gap(run, run / "checkpoint-2") == 0 < weight_gap(run, run / "checkpoint-5")
    assert results(run)["eval_loss"] == curve(run, "eval_loss")[1]
    assert not capsys.readouterr().err and "early stopping" not in caplog.text
    finetune(job)
    assert curve(run, "loss", "step")[-1] == 5 and weight_gap(run, run / "checkpoint-2") == 0


@pytest.mark.parametrize(("metric", "pick"), [("ppl", min), ("accuracy", max)])
def test_the_best_evaluation_is_saved_even_between_save_steps(job, metric, pick):
    job |= {"evaluation_strategy": "steps", "eval_steps": 1, "save_steps": 100, "learning_rate": 0.05}
    run = finetune(job, load_best_model_at_end=True, metric_for_best_model=metric, save_total_limit=1)
    values = curve(run, f"eval_{metric}")[:6]
    best = values.index(pick(values)) + 1
    assert results(run)["best_step"] == best and results(run)[f"eval_{metric}"] == pick(values) != values[0]
    assert weight_gap(run, run / f"checkpoint-{best}") == 0


def test_uploads_are_whole_and_a_failed_one_is_made_up_for(job, tmp_path, capsys):
    copy = tmp_path / "copy"
    job |= {"upload_to": copy, "upload_checkpoints": True, "save_steps": 3, "do_eval": True}
    copy.write_text("in the way")
    with mock.patch("time.sleep"):
        assert not finetune(job, status=2).exists()
        copy.unlink()
        with during_step(5, (copy / "checkpoint-6").touch):
            run = finetune(job, status=2)
    assert str(copy) in capsys.readouterr().err and verify(run / "checkpoint-6")["step"] == 6
    (copy / "checkpoint-6").unlink()
    finetune(job)
    assert [verify(copy / name) for name in (".", "checkpoint-3", "checkpoint-6")] == [
        verify(run / name) for name in (".", "checkpoint-3", "checkpoint-6")
    ]
    assert "eval_loss" in json.loads((copy / "all_results.json").read_text()) and (copy / "report.html").exists()
