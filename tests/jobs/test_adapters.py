"""`adapter` and `fuse_adapters` on the command line."""

import json

import numpy as np
import pytest

from paddle_trainers import Fuse, Stack, load_model
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.cli.main import main
from tests import runs, tiny_tasks
from tests.faults import stop_at

# Each task's model, kind of data, and settings.
TASKS = {
    "causal_lm": ("llama", None, {"adapter": "par_bn", "eval_with_do_generation": True, "tgt_length": 4}),
    "seq2seq": ("t5", None, {"predict_with_generate": True, "tgt_length": 4, "num_beams": 2}),
    "classification": ("bert", "single_label", {"adapter_options": ["dropout=0.1", "leave_out=[0]"]}),
    "reranker": ("llama", "group", {"reranker_head": "yes_no", "yes_no_tokens": ["y", "n"], "max_negatives": 1}),
    "embedding": ("bert", "pair", {"adapter": "lora"}),
    "span_qa": ("bert", "question", {"adapter": "double_seq_bn"}),
}


@pytest.fixture
def adapter_job(job, bases, tmp_path):
    def settings(task):
        model, kind, own = TASKS[task]
        data = {"dataset_name_or_path": tiny_tasks.write_data(tmp_path / kind, kind)} if kind else {}
        shared = {key: value for key, value in job.items() if key != "tgt_length"} | {"max_steps": 4, "do_eval": True}
        return {**shared, **data, "task": task, "model_name_or_path": bases[model], "adapter": "seq_bn", **own}

    return settings


def without_adapter(job):
    return {key: value for key, value in job.items() if not key.startswith("adapter")}


def weight_files(run):
    return {path.name: path.read_bytes() for path in run.glob("*.safetensors")}


@pytest.mark.parametrize("task", TASKS)
def test_every_task_trains_an_adapter_resumes_exactly_and_reloads(task, adapter_job, tmp_path, capsys):
    whole = runs.finetune(job := adapter_job(task))
    assert "Running the fast path" in capsys.readouterr().out
    stop_at(2, job, output_dir=tmp_path / "resumed")
    resumed = runs.finetune(job, output_dir=tmp_path / "resumed")
    assert weight_files(resumed) == weight_files(whole) and runs.curve(resumed, "loss") == runs.curve(whole, "loss")
    own = {f"adapter-{task}.safetensors", *([f"head-{task}.safetensors"] if TASKS[task][1] else [])}
    assert weight_files(resumed / "checkpoint-2").keys() == {*own, "optimizer-0.safetensors"}
    assert all((resumed / "checkpoint-2" / name).exists() for name in ("tokenizer.json", "training_args.json"))
    changes = {"model_name_or_path": whole, "do_train": False, "fast_path": False, "output_dir": tmp_path / "again"}
    assert runs.scores(runs.finetune(without_adapter(job), **changes)) == pytest.approx(runs.scores(whole), rel=1e-4)
    if task == "causal_lm":
        assert main(["generate", str(whole), "--prompt", "red"]) == 0


def test_two_runs_are_fused_and_the_report_shows_the_attention(adapter_job, tmp_path):
    job = adapter_job("classification")
    members = [runs.finetune(job, output_dir=tmp_path / str(seed), seed=seed) for seed in (1, 2)]
    run = runs.finetune(without_adapter(job), fuse_adapters=members, adapter_name="mix")
    names = ["classification", "classification-2"]
    assert adapters_of(load_model(run)).active == Fuse(*names, name="mix")
    for member, name in zip(members, names, strict=True):
        assert (
            weight_files(run)[f"adapter-{name}.safetensors"] == weight_files(member)[f"adapter-{names[0]}.safetensors"]
        )
    fusion = json.loads((run / "fusion_attention.json").read_text())["fusions"]["mix"]
    ((site, weights),) = fusion["sites"].items()
    assert (fusion["members"], site, sum(weights)) == (names, "1_feed_forward", pytest.approx(1))
    page = (run / "report.html").read_text()
    assert f"<td>1 feed forward</td><td>{weights[0]:.1%}</td>" in page and "Fusion penalty" in page
    assert np.all(np.array(runs.curve(run, "fusion_penalty")[1:]) > 0)


def test_a_run_is_trained_further_or_gets_a_new_adapter_on_top(adapter_job, tmp_path, capsys):
    first, file = runs.finetune(job := adapter_job("span_qa")), "adapter-span_qa.safetensors"
    job |= {"model_name_or_path": first}
    assert weight_files(runs.finetune(job, output_dir=tmp_path / "further"))[file] != weight_files(first)[file]
    top = runs.finetune(job, adapter_name="top", output_dir=tmp_path / "top")
    assert weight_files(top)[file] == weight_files(first)[file]
    assert adapters_of(load_model(top)).active == Stack("span_qa", "top")
    runs.finetune(job, status=2, adapter="seq_bn", output_dir=tmp_path / "other")
    assert "has its own 'span_qa', with other settings" in capsys.readouterr().err
    assert main(["export", str(first), "--to", str(tmp_path / "export")]) == 2
    assert "cannot be exported" in capsys.readouterr().err


def test_a_named_lora_is_exported_merged(adapter_job, tmp_path):
    run = runs.finetune(job := adapter_job("embedding"))
    assert main(["export", str(run), "--to", str(tmp_path / "export")]) == 0
    changes = {"model_name_or_path": tmp_path / "export", "do_train": False, "output_dir": tmp_path / "again"}
    assert runs.scores(runs.finetune(without_adapter(job), **changes)) == pytest.approx(runs.scores(run), rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"adapter": "houlsby"}, "not one of seq_bn"),
        ({"adapter_name": "a"}, "adapter is not"),
        ({"adapter": "seq_bn", "adapter_name": "../a"}, "cannot name"),
        ({"adapter": "seq_bn", "adapter_options": "rank=2"}, "no option 'rank'"),
        ({"adapter": "seq_bn", "lora": True}, "Remove one"),
        ({"adapter": "seq_bn", "continue_training": False}, "random weights"),
        ({"fuse_adapters": ["a"]}, "two folders or more"),
        ({"label_names": ["a"]}, "set columns instead"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(changes, words, job, capsys):
    runs.finetune(job, status=2, **changes)
    assert words in capsys.readouterr().err
