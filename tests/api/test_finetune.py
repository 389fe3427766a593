"""`finetune` from Python gives what the command gives, from files and from rows in memory."""

import gc
import io
import json
import os
import random
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest

from paddle_trainers import UserError, finetune, load_model
from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.data.io.memory import as_location, copy_at
from paddle_trainers.framework import paddle
from paddle_trainers.parallel import process
from tests import runs, tiny, tiny_tasks
from tests.faults import assert_same_run, during_step, terminate

# isort: split
from paddlenlp.trainer import TrainerCallback

TRAIN = tiny.text_rows(11, 0)
DEV = tiny.text_rows(5, 1)
KEYS = {"per_device_train_batch_size": 4, "max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1}
KEYS |= {"lora": True, "lora_dropout": 0.1, "threads": 1, "report_to": "none"}


@pytest.fixture(scope="module")
def by_command(tiny_llama, tiny_data, tmp_path_factory):
    paths = {"model_name_or_path": tiny_llama, "dataset_name_or_path": tiny_data}
    return runs.finetune(KEYS | paths, output_dir=tmp_path_factory.mktemp("command"), do_train=True, do_eval=True)


@pytest.fixture
def call(tiny_llama, tmp_path):
    data = {"train": TRAIN, "validation": DEV}
    return KEYS | {"model_name_or_path": tiny_llama, "dataset_name_or_path": data, "output_dir": tmp_path / "run"}


def test_three_keywords_and_lora_are_a_run(tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pandas.DataFrame(TRAIN).to_csv("my.csv", index=False)
    run = finetune(model_name_or_path=tiny_llama, dataset_name_or_path="my.csv", output_dir="out", lora=True)
    assert run.output_dir == Path("out")
    assert run.metrics["train_loss"] == runs.results(run.output_dir)["train_loss"]
    assert lora_layers(load_model(run))
    assert not capsys.readouterr().err
    with pytest.raises(UserError, match="need do_eval"):
        run.predictions()


def test_rows_in_memory_train_resume_and_own_their_folder_as_files_do(call, by_command):
    with during_step(2, terminate), pytest.raises(SystemExit):
        finetune(**call)
    changed = [{**TRAIN[0], "tgt": "another"}, *TRAIN[1:]]
    with pytest.raises(UserError, match="belongs to another run: train_data"):
        finetune(**call | {"dataset_name_or_path": changed})
    with pytest.raises(UserError, match=r"resume_from_checkpoint=False, and there is .*checkpoint-2"):
        finetune(**call, resume_from_checkpoint=False)
    tables = datasets.DatasetDict(train=datasets.Dataset.from_list(TRAIN), dev=datasets.Dataset.from_list(DEV))
    run = finetune(**call | {"dataset_name_or_path": tables}, resume_from_checkpoint=True)
    assert_same_run(run.output_dir, by_command)
    assert run.metrics["eval_loss"] == runs.results(by_command)["eval_loss"]
    assert [event["step"] for event in run.history] == [1, 2, 3, 3]
    assert TRAIN[0]["src"] not in (run.output_dir / "training_args.json").read_text()


def state_of_process():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    generators = (random.getstate(), np.random.get_state()[1].tolist(), paddle.get_rng_state()[0].current_seed())
    modes = (process.threads_in_use(), paddle.is_grad_enabled(), paddle.get_default_dtype())
    return handlers, generators, modes, dict(os.environ)


def test_it_runs_again_as_in_a_notebook_and_leaves_nothing_behind(call, by_command, tmp_path, monkeypatch):
    models = []

    class Watcher(TrainerCallback):
        def on_train_end(self, args, state, control, model=None, **kwargs):
            models.append(weakref.ref(model))

    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    call |= {"dataset_name_or_path": {"train": [*TRAIN, {"src": "no answer"}], "dev": DEV}, "skip_bad_rows": True}
    process.use_threads(2)
    gc.disable()
    try:
        with paddle.no_grad(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as notices:
            before = state_of_process()
            first = finetune(**call, callbacks=[Watcher()])
            assert state_of_process() == before
            assert models[0]() is None
            with ThreadPoolExecutor() as thread:
                second = thread.submit(finetune, **call | {"output_dir": tmp_path / "second"}).result()
    finally:
        gc.enable()
        process.use_threads(1)
    assert_same_run(first.output_dir, by_command)
    assert_same_run(second.output_dir, by_command)
    assert notices.getvalue().count("the train data in memory, row 12: field 'tgt' is missing") == 2


def test_a_metric_function_scores_the_texts_and_chooses_the_best_step(call):
    seen = []

    def falling(predictions, references):
        seen.append((predictions, references))
        return {"mine": np.float32(-len(seen))}

    best = {"evaluation_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    run = finetune(
        **call | {"max_steps": 2}, **best, compute_metrics=falling, metric_for_best_model="mine", tgt_length=4
    )
    assert (run.metrics["best_step"], run.metrics["eval_mine"]) == (1, -3)
    assert seen[-1] == ([row["output"] for row in run.predictions()], [row["tgt"] for row in DEV])
    assert "eval_rouge1" in run.metrics


def test_a_classifiers_metric_function_gets_labels(tmp_path):
    def right(predictions, references):
        return {"right": np.mean(np.equal(np.array(predictions, object), references))}

    run = finetune(
        {"task": "classification", "max_steps": 1, "threads": 1, "dev_fraction": 0.5},
        model_name_or_path=tiny_tasks.write_encoder(tmp_path / "bert"),
        dataset_name_or_path=pandas.DataFrame(tiny_tasks.rows("single_label", 20)),
        output_dir=tmp_path / "run",
        compute_metrics=right,
    )
    assert run.metrics["eval_right"] == run.metrics["eval_accuracy"] > 0


def test_a_config_file_says_what_to_do_and_keywords_win(by_command, tiny_data, tmp_path):
    config = tmp_path / "job.json"
    config.write_text(json.dumps({"do_eval": True, "model_name_or_path": "other", "max_eval_samples": 1}))
    data = tiny_data / "dev.json"
    run = finetune(
        config,
        model_name_or_path=by_command,
        dataset_name_or_path=data,
        output_dir=tmp_path / "run",
        max_eval_samples=None,
    )
    assert "train_loss" not in run.metrics
    assert run.metrics["eval_loss"] == pytest.approx(runs.results(by_command)["eval_loss"], rel=1e-5)


def test_values_are_copied_as_a_file_would_hold_them():
    def copied(rows):
        return runs.json_lines(copy_at(as_location(rows)))

    table = datasets.Dataset.from_dict({"label": [1, 0]}).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    assert copied(table.with_format("numpy")) == [{"label": "yes"}, {"label": "no"}]
    assert copied(pandas.DataFrame({"a": ["x", None], "b": [0.1, np.nan]})) == [
        {"a": "x", "b": 0.1},
        {"a": None, "b": None},
    ]
    row = {"path": "a.py", "score": np.float32(0.1), "ids": np.arange(2), "text": "a\u2028b"}
    assert copied([row]) == [{**row, "score": 0.1, "ids": [0, 1]}]
    mix = as_location([{"path": [row], "weight": 2}, Path("a.csv")])
    assert mix == [{"path": as_location([row]), "weight": 2}, "a.csv"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"max_steps": "many"}, "max_steps must be a whole number"),
        ({"train_dataset": TRAIN}, "goes in dataset_name_or_path"),
        ({"output_dir": None}, r"or as output_dir=\.\.\."),
        ({"model_name_or_path": paddle.nn.Layer()}, "Give a loaded one to a trainer"),
        ({"config": 3}, "config is a int"),
        ({"callbacks": [print]}, "TrainerCallback"),
        ({"do_train": False, "do_eval": False}, "nothing to do"),
        ({"compute_metrics": lambda prediction: {}}, "takes the predictions and the references"),
        ({"compute_metrics": lambda *_: {}, "dataset_name_or_path": TRAIN}, "nothing is evaluated"),
        ({"compute_metrics": lambda *_: {}, "task": "dpo"}, "compute_metrics is for task="),
        ({"compute_metrics": lambda *_: 0.5, "eval_on_start": True, "tgt_length": 1}, "This one returned 0.5"),
        ({"compute_metrics": lambda *_: {"loss": 1}, "eval_on_start": True, "tgt_length": 1}, "named 'loss'"),
        ({"dev_fraction": 0.2}, "data for dev is given too"),
        ({"dataset_name_or_path": TRAIN, "do_eval": True}, "The data has no dev split"),
        ({"dataset_name_or_path": []}, "no row in the data in memory"),
        ({"dataset_name_or_path": TRAIN[0]}, "give rows as a list"),
        ({"dataset_name_or_path": iter(TRAIN)}, "Make a list"),
        ({"dataset_name_or_path": [("a prompt", "an answer")]}, "row 1: a row must be an object"),
        ({"dataset_name_or_path": [{"in": "a", "out": "b"}]}, "has no known shape"),
        ({"dataset_name_or_path": [{"src": "a", "tgt": object()}]}, "field 'tgt' must be text"),
        ({"dataset_name_or_path": tiny.token_rows([2])}, "go to a trainer"),
    ],
)
def test_a_mistake_is_a_user_error(call, change, message):
    with pytest.raises(UserError, match=message):
        finetune(**call | change)
