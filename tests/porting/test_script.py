"""A script for PaddleNLP's LlamaTrainer runs with one changed import, and gives what that trainer gave."""

import json
import logging
import os
import shutil
import subprocess
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sentencepiece

import paddle_trainers as pt
from paddle_trainers import console
from paddle_trainers.cli.main import main
from paddle_trainers.framework import paddle
from paddle_trainers.metrics import compute_metrics, compute_metrics_not_do_generation
from tests import tiny
from tests.porting import finetune_generation as script
from tests.porting.support import greedy, logits
from tests.runs import ROOT, curve, flags, json_lines, launcher, scores, weight_gap

# isort: split
from paddlenlp.peft import LoRAModel, PrefixModelForCausalLM
from paddlenlp.peft.prefix import llama_postprocess_past_key_value
from paddlenlp.trainer import Trainer, TrainerCallback
from paddlenlp.transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, LlamaTokenizer
from paddlenlp.utils.log import logger

ROWS = 4  # all in each step, so that their order does not matter
METHODS = {
    "full": {"learning_rate": 3e-3},
    "lora": {"lora": True, "learning_rate": 2e-2},
    # PaddleNLP counts padding in a token's distance from the prefix, so only one length makes all batches alike.
    "prefix": {"prefix_tuning": True, "prefix_projection": True, "padded_length": 24, "learning_rate": 2e-2},
}
ADAPTERS = ["lora", "prefix"]


class StockTrainer(Trainer):
    """PaddleNLP's own loop, with the example's schedule."""

    def __init__(self, do_generation, **named):
        super().__init__(preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1), **named)
        self.losses = []

    def log(self, logs, **named):
        super().log(logs, **named)
        if "loss" in logs:
            self.losses.append(logs["loss"])

    def create_scheduler(self, num_training_steps):
        fall = (1 - self.args.lr_decay_ratio) / num_training_steps
        self.lr_scheduler = paddle.optimizer.lr.LambdaDecay(self.args.learning_rate, lambda step: 1 - fall * step)
        return self.lr_scheduler


@contextmanager
def logged():
    """The messages that PaddleNLP's logger lets through."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.logger.removeHandler(handler)


def run_script(settings, **changes):
    settings = {**settings, **changes}
    console._noticed.clear()
    with logged() as log, redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        trainer = script.main(flags(settings))
    folder = Path(settings["output_dir"])
    return SimpleNamespace(trainer=trainer, folder=folder, log="\n".join(log), out=out.getvalue(), err=err.getvalue())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A Llama and its SentencePiece tokenizer, as PaddleNLP saves them."""
    folder = tmp_path_factory.mktemp("base")
    vocabulary = tmp_path_factory.mktemp("vocabulary") / "pieces"
    texts = (f"{row['src']} {row['tgt']}" for row in tiny.text_rows(40))
    options = {"model_type": "bpe", "vocab_size": 64, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_prefix=str(vocabulary), **options)
    LlamaTokenizer(f"{vocabulary}.model").save_pretrained(str(folder))
    paddle.seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=64, initializer_range=0.2, **sizes)).save_pretrained(str(folder))
    return folder


@pytest.fixture(scope="module")
def settings(base, tmp_path_factory):
    """Of each method's run."""
    folder = tmp_path_factory.mktemp("runs")
    shared = {
        "model_name_or_path": base,
        "dataset_path": tiny.write_data(folder / "data", train=ROWS, dev=4),
        "device": "cpu",
        "per_device_train_batch_size": ROWS,
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "label_smoothing": 0,
        "report_to": "none",
    }
    return {method: {**shared, **own, "output_dir": folder / method} for method, own in METHODS.items()}


@pytest.fixture(scope="module")
def runs(settings):
    return {method: run_script(settings[method]) for method in METHODS}


def stock_model(base):
    return AutoModelForCausalLM.from_pretrained(str(base))


def test_the_metric_functions_are_beside_the_trainer():
    assert pt.compute_metrics is compute_metrics
    assert pt.compute_metrics_not_do_generation is compute_metrics_not_do_generation


@pytest.mark.parametrize("method", METHODS)
def test_a_run_is_that_of_paddlenlps_trainer(method, runs, settings, base, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "LlamaTrainer", StockTrainer)
    stock = run_script(settings[method], output_dir=tmp_path, save_strategy="no", disable_tqdm=True)
    run = runs[method]
    losses = stock.trainer.losses
    assert curve(run.folder, "loss") == pytest.approx(losses, rel=1e-4)
    for name in ("eval_loss", "eval_accuracy"):
        assert scores(run.folder)[name] == pytest.approx(scores(stock.folder)[name], rel=1e-4)
    np.testing.assert_allclose(logits(run.trainer.model), logits(stock.trainer.model), atol=2e-3)
    assert abs(logits(run.trainer.model) - logits(stock_model(base))).max() > 0.1

    assert f"Running the {'stock' if method == 'prefix' else 'fast'} path" in run.out
    assert not run.err
    assert json.loads((run.folder / "trainer_state.json").read_text())["global_step"] == 4
    assert json.loads((run.folder / "train_results.json").read_text())["train_loss"] == pytest.approx(np.mean(losses))


def test_two_ranks_give_what_one_process_does(runs, settings, tmp_path):
    halves = [
        flags({**settings[method], "output_dir": tmp_path / method, "per_device_train_batch_size": ROWS // 2})
        for method in METHODS
    ]
    command = [*launcher(2, tmp_path / "log"), Path(__file__).with_name("worker.py"), json.dumps(halves)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    for method, run in runs.items():
        assert curve(tmp_path / method, "loss") == pytest.approx(curve(run.folder, "loss"), rel=1e-4)
        assert scores(tmp_path / method) == pytest.approx(scores(run.folder), rel=1e-3)
        np.testing.assert_allclose(logits(pt.load_model(tmp_path / method)), logits(run.trainer.model), atol=2e-3)
    assert done.stdout.count("The script starts from") == done.stdout.count("***** test metrics *****") == len(METHODS)
    assert "Running training" not in done.stdout


def test_the_scripts_own_logging_is_heard_and_the_loops_is_not(runs):
    log = runs["lora"].log
    for asked in ("The script starts", "Script Configuration", "Trainable parameters", "train_loss ", "eval_accuracy "):
        assert asked in log
    assert "All model checkpoint weights were used" in log
    for narration in ("Running training", "global seed", "Training Configuration", "max_steps is given"):
        assert narration not in log


def test_a_callback_is_heard_within_a_run_that_is_otherwise_quiet(tiny_llama, tmp_path):
    class Speaks(TrainerCallback):
        def on_train_end(self, args, state, control, **named):
            logger.info("done")

    with logged() as log:
        args = pt.FinetuneArguments(output_dir=str(tmp_path), max_steps=1, threads=1, report_to="none")
        model = pt.load_model(tiny_llama)
        trainer = pt.LlamaTrainer(model=model, args=args, train_dataset=tiny.token_rows([3]), callbacks=[Speaks()])
        trainer.train()
        assert log == ["done"]
        trainer.print_config(SimpleNamespace(answer=42), "Own")
        assert any("answer" in line for line in log)

        level = logger.logger.level
        logger.set_level("INFO")
        try:
            trainer.train()
        finally:
            logger.logger.setLevel(level)
        assert any("Running training" in line for line in log)


def test_the_scripts_default_smoothing_is_named(runs, settings, tmp_path, capsys):
    defaults = {name: value for name, value in settings["full"].items() if name != "label_smoothing"}
    run = run_script(defaults, output_dir=tmp_path, max_steps=1)
    assert run.err.startswith("notice: label_smoothing=0.1 is applied") and "set it to 0" in run.err
    assert curve(run.folder, "loss")[0] != pytest.approx(curve(runs["full"].folder, "loss")[0], rel=1e-4)

    console._noticed.clear()
    args = pt.FinetuneArguments(output_dir=str(tmp_path), label_smoothing=0.1, report_to="none")
    pt.LlamaTrainer(model=run.trainer.model, args=args, train_dataset=run.trainer.train_dataset)
    assert "notice" not in capsys.readouterr().err


@pytest.mark.parametrize("method", METHODS)
def test_paddlenlp_and_load_model_read_the_result(method, runs, base):
    run = runs[method]
    load = {
        "full": AutoModelForCausalLM.from_pretrained,
        "lora": lambda folder: LoRAModel.from_pretrained(stock_model(base), folder),
        "prefix": lambda folder: PrefixModelForCausalLM.from_pretrained(
            stock_model(base), folder, llama_postprocess_past_key_value
        ),
    }[method]
    for folder in (run.folder, run.folder / "checkpoint-4"):
        for model in (load(str(folder)), pt.load_model(folder)):
            np.testing.assert_allclose(logits(model), logits(run.trainer.model), atol=1e-4)


@pytest.mark.parametrize("method", ADAPTERS)
def test_generate_writes_the_trained_models_text(method, runs, base, capsys):
    tokenizer = AutoTokenizer.from_pretrained(str(base))
    prompt = tokenizer("1 red pub:")["input_ids"]
    wanted = greedy(runs[method].trainer.model, prompt, 8, tokenizer.eos_token_id)
    assert wanted != greedy(stock_model(base), prompt, 8, tokenizer.eos_token_id)
    capsys.readouterr()
    assert main(["generate", str(runs[method].folder), "--prompt", "1 red pub:", "--tgt_length", "8"]) == 0
    assert capsys.readouterr().out.strip() == tokenizer.decode(wanted, skip_special_tokens=True).strip()


def test_a_lora_run_is_exported(runs, base, tmp_path):
    run = runs["lora"]
    assert main(["export", str(run.folder), "--to", str(tmp_path / "merged")]) == 0
    np.testing.assert_allclose(logits(pt.load_model(tmp_path / "merged")), logits(run.trainer.model), atol=1e-4)
    assert main(["export", str(run.folder), "--to", str(tmp_path / "adapter"), "--adapter"]) == 0
    np.testing.assert_allclose(logits(pt.load_model(tmp_path / "adapter")), logits(run.trainer.model), atol=1e-4)


def test_what_cannot_take_a_prefix_refuses_it_by_name(runs, job, tmp_path, capsys):
    run = str(runs["prefix"].folder)
    export = ["export", run, "--to", str(tmp_path / "export")]
    for command in (export, [*export, "--adapter"], ["finetune", *flags({**job, "model_name_or_path": run})]):
        assert main(command) == 2
        assert "prefix-tuning run" in capsys.readouterr().err
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("method", ADAPTERS)
def test_the_script_resumes_its_run(method, runs, settings, tmp_path):
    run = runs[method]
    shutil.copytree(run.folder / "checkpoint-2", tmp_path / "checkpoint-2")
    resumed = run_script(settings[method], output_dir=tmp_path)
    assert "global step 2 /" not in resumed.out and "global step 3 /" in resumed.out
    assert weight_gap(resumed.folder, run.folder) == 0


@pytest.mark.parametrize("method", ADAPTERS)
def test_the_best_weights_are_saved_and_generate_in_evaluation(method, settings, tmp_path):
    every_step = {"evaluation_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    # The training loss only falls, so on the training rows the highest is the first.
    data = tiny.write_data(tmp_path / "data", train=ROWS, dev=tiny.text_rows(ROWS))
    worst = {"dataset_path": data, "metric_for_best_model": "loss", "greater_is_better": True}
    run = run_script(settings[method] | every_step | worst, output_dir=tmp_path / "run", eval_with_do_generation=True)
    assert (
        weight_gap(run.folder, run.folder / "checkpoint-1") == 0 < weight_gap(run.folder, run.folder / "checkpoint-4")
    )

    tokenizer = run.trainer.tokenizer
    rows = json_lines(data / "dev.json")
    prompts = [tokenizer(row["src"])["input_ids"] for row in rows]
    outputs = [greedy(run.trainer.model, prompt, 6, tokenizer.eos_token_id) for prompt in prompts]
    texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    assert [row["output"] for row in json_lines(run.folder / "generated_output.json")] == texts
    for name, value in compute_metrics(texts, [row["tgt"] for row in rows]).items():
        assert scores(run.folder)[f"eval_{name}"] == value
