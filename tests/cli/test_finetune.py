import dataclasses
import json
import math
import os
import re
import subprocess
import sys

import pytest

from paddle_trainers.cli import finetune as command
from paddle_trainers.cli.main import main
from paddle_trainers.kernels.cpu import bf16
from tests import tiny, tiny_tasks
from tests.runs import ROOT, SCRIPT, curve, finetune, flags, json_lines, launch, results, scores, weight_gap

PATHS = ("model_name_or_path", "dataset_name_or_path", "output_dir")


@pytest.mark.parametrize(("config", "more"), [("sft", []), ("lora", []), ("lora", ["--fast_path=false"])])
def test_the_stock_configs_run_with_one_notice_and_no_warning(job, config, more):
    words = [
        sys.executable,
        SCRIPT,
        ROOT / f"llm/config/{config}_argument.json",
        *flags({key: job[key] for key in PATHS}),
        *more,
    ]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (notice,) = [line for line in done.stderr.splitlines() if "bf16" not in line]
    assert notice.startswith("notice: Running without") and "sharding=stage" in notice
    assert len(done.stderr.splitlines()) == (1 if bf16.has_instructions() and not more else 2)
    run = job["output_dir"]
    assert results(run)["eval_ppl"] == pytest.approx(math.exp(results(run)["eval_loss"]))
    assert results(run)["eval_accuracy"] == max(curve(run, "eval_accuracy"))
    assert done.stdout.count("loss:") == len(curve(run, "loss"))
    kinds = {path.suffix for path in run.rglob("*") if path.is_file() and "runs" not in path.parts}
    assert kinds == {".json", ".jsonl", ".safetensors", ".html", ""}


def test_one_and_two_launched_processes_give_one_curve_and_one_evaluation(job, tmp_path):
    settings = {**job, "do_eval": True, "do_predict": True, "eval_with_do_generation": True, "label_smoothing": 0.1}
    settings |= {"dataset_name_or_path": tiny.write_data(tmp_path / "data", train=9), "per_device_eval_batch_size": 2}
    del settings["threads"]
    one = tmp_path / "one"
    two = tmp_path / "two"
    cores = int(re.search(r"(\d+) CPU thread", launch(1, settings, output_dir=one).stdout)[1])
    output = launch(2, settings, output_dir=two, gradient_accumulation_steps=1).stdout
    assert f"on {max(cores // 2, 1)} CPU thread" in output and output.count("loss:") == 6
    keys = ("loss", "ppl", "grad_norm", "learning_rate", "accuracy")
    assert curve(two, *keys) == pytest.approx(curve(one, *keys), rel=1e-4) and weight_gap(one, two) < 1e-4
    assert curve(one, "avg_samples") == [4, 4, 1] * 2 and curve(two, "avg_samples") == [2, 2, 0.5] * 2
    assert scores(two) == pytest.approx(scores(one), rel=1e-4)
    for name, rows in {"generated_output.json": tiny.text_rows(5, 1), "test_output.json": tiny.text_rows(3, 2)}.items():
        assert json_lines(two / name) == json_lines(one / name)
        assert [{"src": row["src"], "tgt": row["tgt"]} for row in json_lines(two / name)] == rows


def test_an_overfitted_run_writes_its_targets_stops_and_can_be_tried_and_scored(job, tmp_path, capsys):
    rows = [
        {"src": f"PROMPT {word[0]}", "tgt": f"an {word} sat on it"}
        for word in ["ant", "elk", "owl", "ibis", "urial", "yak", "hen", "cod"]
    ]
    settings = {
        "dataset_name_or_path": tiny.write_data(tmp_path / "data", rows, rows, rows),
        "prompt_template": "Q {src}\n",
    }
    settings |= {"per_device_train_batch_size": 4, "max_steps": 120, "learning_rate": 0.01, "tgt_length": 60}
    run = finetune(job, **settings, do_eval=True, eval_on_start=True, eval_with_do_generation=True)
    assert json_lines(run / "generated_output.json") == [{**row, "output": row["tgt"]} for row in rows]
    assert [event["step"] for event in json_lines(run / "metrics.jsonl") if "eval_loss" in event] == [0, 120]
    output = capsys.readouterr().out
    assert re.search(r"before +after\n(.*\n)+bleu4 +0\.0000 +1\.0000", output) and "output  an ant sat on it" in output

    assert main(["score", str(run / "generated_output.json")]) == 0
    scored = json.loads(capsys.readouterr().out)
    assert all(scored[name] == results(run)[f"eval_{name}"] == 1 for name in ("rouge1", "rouge2", "rougel", "bleu4"))
    assert main(["generate", str(run), "--prompt", "PROMPT o"]) == 0
    assert capsys.readouterr().out == "an owl sat on it\n"
    (tmp_path / "prompts.txt").write_text("PROMPT y\nPROMPT e\n")
    assert main(["generate", str(run), "--input", str(tmp_path / "prompts.txt"), "--tgt_length", "6"]) == 0
    assert [json.loads(line)["output"] for line in capsys.readouterr().out.splitlines()] == ["an yak", "an elk"]


def test_generation_leaves_the_loss_as_it_is_with_a_chat_template(job, tmp_path):
    settings = {**job, "do_train": False, "do_eval": True, "chat_template": "default"}
    plain = scores(finetune(settings))
    generated = scores(finetune(settings, eval_with_do_generation=True, output_dir=tmp_path / "g"))
    assert generated.items() > plain.items() and "eval_bleu4" in generated


def test_flags_win_over_the_file_and_take_paddlenlps_forms(job, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("learning_rate: 3e-5\nseed: 1\nsave_strategy: no\nlora: true\npissa: false\nmax_steps: null\n")
    words = ["--seed=2", "--do-train", "--recompute", "False", "--lora_target_modules", "q_proj", "v_proj"]
    args = command.parse([str(config), *flags({key: job[key] for key in PATHS}), *words])
    assert (args.learning_rate, args.seed, args.do_train, args.recompute, args.max_steps) == (3e-5, 2, True, False, -1)
    assert args.lora_target_modules == ["q_proj", "v_proj"] and args.save_strategy.value == "no"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rat": 1}, "'learning_rat' is not a setting. Did you mean 'learning_rate'?"),
        ({"max_steps": "2.5"}, "max_steps must be a whole number, not '2.5'"),
        ({"learning_rate": "nan"}, "learning_rate must be a number"),
        ({"do_eval": "maybe"}, "do_eval must be true or false"),
        ({"per_device_train_batch_size": 0}, "per_device_train_batch_size must be at least 1"),
        ({"save_strategy": "epochs"}, "Did you mean 'epoch'?"),
        ({"optim": "sgd"}, "sgd"),
        ({"tensor_parallel_degree": 2}, "tensor_parallel_degree=2 needs GPUs"),
        ({"pipeline_parallel_degree": 2}, "pipeline_parallel_degree=2 needs GPUs"),
        ({"device": "gpu"}, "device=gpu"),
        ({"pissa": True}, "pissa is on"),
        ({"weight_quantize_algo": "nf4"}, "Quantized weights cannot be trained. Set lora"),
        ({"weight_quantize_algo": "llm.int8", "lora": True}, "one of nf4, weight_only_int8, none, not 'llm.int8'"),
        ({"weight_quantize_algo": "weight_only_int8", "qlora_weight_double_quant": True}, "is a setting of NF4"),
        ({"weight_quantize_algo": "nf4", "weight_blocksize": 48}, "must be a power of two"),
        ({"to_static": True}, "to_static=True is not supported"),
        ({"lora_rank": 4}, "lora_rank is set, but lora is not"),
        ({"top_p": 0.5}, "top_k=1 is greedy"),
        ({"report_to": "visualdll"}, "Did you mean 'visualdl'?"),
        ({"metric_tokenizer": "words"}, "words"),
        ({"evaluation_strategy": "epoch", "metric_for_best_model": "rougel"}, "need eval_with_do_generation"),
        ({"do_train": False}, "nothing to do"),
        ({"model_name_or_path": ""}, "model_name_or_path is not set"),
        ({"num_train_epochs": 0.01}, "make no step"),
    ],
)
def test_bad_settings_get_one_message(job, capsys, change, message):
    finetune(job, status=2, **change)
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) == 1


def test_the_docs_sort_every_key():
    from paddle_trainers import FinetuneArguments
    from paddle_trainers.config import inherited, script_keys

    page = (ROOT / "docs/reference/keys.md").read_text()
    names = [field.name for field in dataclasses.fields(FinetuneArguments)]
    assert [
        name for name in [*names, *script_keys.WITHOUT_EFFECT, *script_keys.NOT_OFFERED] if f"`{name}`" not in page
    ] == []
    table = dict(re.findall(r"^\| (Without effect|Refused|Split models only) \|(.*)", page, re.MULTILINE))
    kinds = {
        "Without effect": inherited.HARMLESS,
        "Refused": inherited.REFUSED,
        "Split models only": inherited.PADDLENLP_ONLY,
    }
    assert {kind: set(re.findall(r"`(\w+)`", table[kind])) & set(names) for kind in kinds} == {
        k: set(v) for k, v in kinds.items()
    }


def test_a_terminal_shows_progress_and_time_left(monkeypatch, capsys):
    from paddle_trainers.console import progress

    for is_terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda is_terminal=is_terminal: is_terminal)
        with progress("Training", 10, "step", initial=4) as bar:
            bar.refresh()
        assert bool(re.search(r"Training.* 4/10 \[00:00<", capsys.readouterr().err)) == is_terminal


def test_ranks_share_the_cores_whatever_the_launcher_put_in_omp_num_threads(monkeypatch):
    from paddle_trainers.parallel import process

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(32))
    monkeypatch.setattr(process.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(process, "_container_cores", lambda: 12.5)
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", "4")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert process.default_threads() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert process.default_threads() == 5


def test_new_texts_are_labelled_once_the_task_is_named(job, tmp_path, capsys):
    model = tiny_tasks.write_encoder(tmp_path / "bert", "BertForSequenceClassification")
    (tmp_path / "new.csv").write_text("text\nred pub\nblue door\n")
    job |= {"model_name_or_path": model, "dataset_name_or_path": tmp_path / "new.csv"}
    job |= {"do_train": False, "do_predict": True}
    del job["tgt_length"]
    finetune(job, status=2)
    assert "is an encoder, which writes no text. Set task to classification" in capsys.readouterr().err
    assert len(json_lines(finetune(job, task="classification") / "test_output.json")) == 2
    assert "step 0" not in capsys.readouterr().out
