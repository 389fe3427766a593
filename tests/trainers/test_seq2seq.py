import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_trainers import FinetuneArguments, LlamaTrainer, Seq2SeqTrainer, UserError, load_model, load_tokenizer
from paddle_trainers.cli.main import main
from paddle_trainers.framework import paddle
from tests import runs, tiny
from tests import tiny_seq2seq as models

SEARCH = {"predict_with_generate": True, "eval_beams": 3, "no_repeat_ngram_size": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("seq2seq")
    noisy = {f"noisy-{kind}": (kind, {"dropout_rate": 0.1, "dropout": 0.1}) for kind in models.CONFIGS}
    kinds = {**{kind: (kind, {}) for kind in models.CONFIGS}, **noisy}
    return {name: models.write_model(root / name, kind, **changes) for name, (kind, changes) in kinds.items()}


@pytest.fixture
def job(job, folders):
    return {**job, "task": "seq2seq", "model_name_or_path": folders["t5"], "save_strategy": "no"}


def beside(job, name, **changes):
    return runs.finetune(job, output_dir=job["output_dir"].with_name(name), **changes)


@pytest.mark.parametrize("kind", models.CONFIGS)
def test_both_paths_and_any_split_of_the_batch_give_one_run(job, folders, kind, capsys):
    job |= {"model_name_or_path": folders[kind], "label_smoothing": 0.1, "do_eval": True, **SEARCH}
    fast = runs.finetune(job)
    stock = beside(job, "stock", fast_path=False, per_device_train_batch_size=4, gradient_accumulation_steps=1)
    printed = capsys.readouterr()
    assert "the fast path" in printed.out and "the stock path" in printed.out and not printed.err
    assert runs.curve(fast, "loss", "grad_norm") == pytest.approx(runs.curve(stock, "loss", "grad_norm"), rel=5e-3)
    assert runs.scores(fast) == pytest.approx(runs.scores(stock), rel=1e-3)
    assert runs.scores(fast).keys() >= {"eval_loss", "eval_ppl", "eval_accuracy", "eval_rougel", "eval_bleu4"}
    assert runs.json_lines(fast / "generated_output.json") == runs.json_lines(stock / "generated_output.json")


@pytest.mark.parametrize(
    ("kind", "options"), [("t5", {"adafactor": True}), ("bart", {"recompute": True}), ("flan", {"lora": True})]
)
def test_a_resumed_run_is_the_unbroken_one(job, folders, kind, options):
    job |= {"model_name_or_path": folders[f"noisy-{kind}"], "sortish_sampler": True, **options}
    whole = runs.finetune(job, save_strategy="steps", save_steps=2)
    resumed = job["output_dir"].with_name("resumed")
    shutil.copytree(whole / "checkpoint-2", resumed / "checkpoint-2")
    runs.finetune(job, output_dir=resumed)
    assert runs.curve(resumed, "loss", "learning_rate") == runs.curve(whole, "loss", "learning_rate")[4:]
    assert runs.weight_gap(whole, resumed) == 0


def test_two_ranks_with_sharded_adafactor_give_the_run_of_one(job):
    job |= {"sortish_sampler": True, "adafactor": True, "do_eval": True, "per_device_eval_batch_size": 2, **SEARCH}
    alone = beside(job, "alone")
    runs.launch(2, job, gradient_accumulation_steps=1, sharding="stage1", sharding_parallel_degree=2)
    shared = job["output_dir"]
    assert runs.curve(shared, "loss", "grad_norm") == pytest.approx(runs.curve(alone, "loss", "grad_norm"), rel=1e-3)
    assert runs.json_lines(shared / "generated_output.json") == runs.json_lines(alone / "generated_output.json")


@pytest.mark.parametrize(("kind", "options"), [("bart", {}), ("flan", {"lora": True})])
def test_it_learns_rows_by_heart_and_generate_and_export_repeat_them(job, folders, kind, options, tmp_path, capsys):
    rows = [{"src": "one", "tgt": "uno"}, {"src": "seven", "tgt": "siete"}]
    data = tiny.write_data(tmp_path / "data", rows, rows, [{"src": "seven"}])
    job |= {
        "model_name_or_path": folders[kind],
        "dataset_name_or_path": data,
        "prompt_template": "es: {src}",
        **options,
    }
    run = runs.finetune(
        job, max_steps=120, learning_rate=1e-2, logging_steps=60, do_eval=True, do_predict=True, **SEARCH
    )
    assert runs.json_lines(run / "generated_output.json") == [{**row, "output": row["tgt"]} for row in rows]
    assert runs.json_lines(run / "test_output.json") == [{"src": "seven", "output": "siete", "tgt": ""}]
    assert main(["export", str(run), "--to", str(tmp_path / "exported")]) == 0
    assert load_file(tmp_path / "exported" / "model.safetensors").keys() == models.random_weights(kind).keys()
    capsys.readouterr()
    assert main(["generate", str(run), "--prompt", "seven"]) == 0
    assert main(["generate", str(tmp_path / "exported"), "--prompt", "es: one"]) == 0
    assert capsys.readouterr().out == "siete\nuno\n"


def test_the_command_follows_the_schedule_and_adafactor_keeps_a_row_and_a_column(job, capsys):
    job |= {"save_strategy": "steps", "save_steps": 6, "warmup_steps": 2}
    factored = runs.finetune(job, adafactor=True, lr_scheduler_type="cosine", power=2)
    assert "power has no effect on the cosine schedule" in capsys.readouterr().err
    expected = [0, 0.5, *((1 + math.cos(math.pi * step / 4)) / 2 for step in range(4))]
    assert runs.curve(factored, "learning_rate") == pytest.approx([3e-3 * factor for factor in expected])
    adamw = beside(job, "adamw")
    assert runs.curve(adamw, "learning_rate") == pytest.approx([3e-3 * f for f in (0, 0.5, 1, 0.75, 0.5, 0.25)])
    shapes = [array.shape for array in runs.weights(factored).values()]
    state = [load_file(run / "checkpoint-6" / "optimizer-0.safetensors") for run in (factored, adamw)]
    sizes = [sum(array.size for array in arrays.values()) for arrays in state]
    assert sizes == [sum(sum(shape) + 1 for shape in shapes), sum(2 * math.prod(shape) + 2 for shape in shapes)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"neftune": True}, "neftune is for task=causal_lm"),
        ({"zero_padding": True}, "zero_padding is for task=causal_lm"),
        ({"chat_template": "default"}, "chat_template is for task=causal_lm"),
        ({"num_beams": 2, "eval_beams": 3}, "are one setting"),
        ({"num_beams": 2, "top_k": 5}, "Set one of them to 1"),
        ({"adafactor": True, "adam_beta2": 0.9}, "adam_beta2 is for AdamW"),
        ({"length_penalty": 2}, "ranks beams"),
        ({"min_new_tokens": 9}, "between 0 and tgt_length"),
        ({"pad_to_max_length": True, "max_length": 64}, "Lower src_length"),
        ({"recompute": True, "fast_path": False}, "recompute"),
        ({"task": "causal_lm", "ignore_pad_token_for_loss": False}, "is for task=seq2seq"),
        ({"task": "causal_lm"}, "task=seq2seq"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(job, changes, message, capsys):
    runs.finetune(job, status=2, **changes)
    assert message in capsys.readouterr().err


def test_llama_trainer_names_the_right_trainer(folders):
    with pytest.raises(UserError, match="Give it to Seq2SeqTrainer"):
        LlamaTrainer(model=load_model(folders["t5"]))


def test_a_llama_is_refused_for_the_task_and_takes_the_same_search_keys(job, tiny_llama, capsys):
    job |= {"model_name_or_path": tiny_llama, "do_train": False, "do_eval": True, "predict_with_generate": True}
    runs.finetune(job, status=2)
    assert "trains T5 and BART" in capsys.readouterr().err
    greedy, beams = (beside(job, str(beams), task="causal_lm", num_beams=beams) for beams in (1, 4))
    records = runs.json_lines(beams / "generated_output.json")
    assert records != runs.json_lines(greedy / "generated_output.json")
    flags = ["--input", str(job["dataset_name_or_path"] / "dev.json"), "--num_beams", "4", "--tgt_length", "8"]
    capsys.readouterr()
    assert main(["generate", str(tiny_llama), *flags]) == 0
    assert [json.loads(line) for line in capsys.readouterr().out.split("\n")[:-1]] == records


ROWS = models.token_rows([(9, 3), (4, 12), (6, 1), (2, 5), (7, 7)])


def arguments(tmp_path, **changes):
    return FinetuneArguments(str(tmp_path), threads=1, report_to=["none"], per_device_eval_batch_size=2, **changes)


def padding_with(fill):
    def collate(rows):
        widths = {key: max(len(row[key]) for row in rows) for key in rows[0]}
        return {key: [row[key] + [fill] * (width - len(row[key])) for row in rows] for key, width in widths.items()}

    return collate


def mean_loss(model, rows):
    """One row at a time, by the model's own loss."""
    total = 0.0
    for row in rows:
        ids, labels = (paddle.to_tensor([row[key]]) for key in ("input_ids", "labels"))
        inputs = paddle.to_tensor([[model.config.decoder_start_token_id, *row["labels"][:-1]]])
        total += float(model(ids, paddle.ones_like(ids), inputs, labels=labels)[0]) * labels.size
    return float(total) / sum(len(row["labels"]) for row in rows)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_stock_model_collator_and_arguments_from_python(folders, kind, tmp_path):
    from paddlenlp.data import DataCollatorForSeq2Seq
    from paddlenlp.trainer import Seq2SeqTrainingArguments

    loaded, tokenizer, seen = load_model(folders[kind]), load_tokenizer(folders[kind]), []
    paddle.seed(0)
    model = type(loaded)(loaded.config)
    args = Seq2SeqTrainingArguments(
        str(tmp_path),
        learning_rate=1e-2,
        max_steps=5,
        predict_with_generate=True,
        per_device_eval_batch_size=2,
        device="cpu",
        report_to=["none"],
    )
    trainer = Seq2SeqTrainer(
        config=model.config,
        data_args=SimpleNamespace(val_max_target_length=10, eval_beams=2, ignore_pad_token_for_loss=True),
        model=model,
        args=args,
        tokenizer=tokenizer,
        data_collator=DataCollatorForSeq2Seq(tokenizer, model),
        train_dataset=ROWS,
        compute_metrics=lambda outputs: seen.append(outputs) or {"rows": len(outputs.predictions)},
    )
    before = trainer.evaluate(ROWS)["eval_loss"]
    trainer.train()
    ids, labels, metrics = trainer.predict(ROWS)
    assert trainer.task.choose_path().fast and trainer.settings.num_beams == 2
    assert metrics["test_loss"] == pytest.approx(mean_loss(model, ROWS), rel=1e-4) and metrics["test_loss"] < before
    assert ids.shape == (5, 10) and ids.min() >= 0 and metrics["test_rows"] == 5 and "test_bleu4" in metrics
    assert labels.tolist() == [row["labels"] + [models.PAD] * (12 - len(row["labels"])) for row in ROWS]
    assert np.array_equal(seen[-1].label_ids, labels)


def test_padding_is_left_out_of_the_loss_unless_asked_for_and_logits_are_not_kept(folders, tmp_path):
    model = load_model(folders["t5"])

    def predict(ignore):
        args = arguments(tmp_path, task="seq2seq", ignore_pad_token_for_loss=ignore)
        return Seq2SeqTrainer(model=model, args=args, data_collator=padding_with(models.PAD)).predict(ROWS[:2])

    assert predict(True).metrics["test_loss"] == pytest.approx(mean_loss(model, ROWS[:2]), rel=1e-5)
    padded = [{**row, "labels": labels} for row, labels in zip(ROWS, padding_with(0)(ROWS[:2])["labels"], strict=False)]
    assert predict(False).metrics["test_loss"] == pytest.approx(mean_loss(model, padded), rel=1e-5)
    assert predict(True).predictions.shape == (2, 12, 1)


def test_without_a_pad_token_eos_pads_and_is_still_trained(folders, tmp_path):
    model, args = load_model(folders["t5"]), arguments(tmp_path, predict_with_generate=True, tgt_length=12)
    config = SimpleNamespace(pad_token_id=None, eos_token_id=models.EOS)
    _, labels, metrics = Seq2SeqTrainer(config, model=model, args=args, data_collator=padding_with(1)).predict(ROWS)
    assert metrics["test_loss"] == pytest.approx(mean_loss(model, ROWS), rel=1e-5)
    assert labels[2].tolist() == [models.EOS] * 12
    config.eos_token_id = None
    with pytest.raises(UserError, match="pad token or an EOS token"):
        Seq2SeqTrainer(config, model=model, args=args)


def test_a_scheduler_passed_in_wins_with_a_notice(folders, tmp_path, capsys):
    schedule = paddle.optimizer.lr.ExponentialDecay(0.01, 0.5)
    args = arguments(tmp_path, max_steps=3, logging_steps=1, lr_scheduler="cosine")
    Seq2SeqTrainer(model=load_model(folders["t5"]), args=args, train_dataset=ROWS, optimizers=(None, schedule)).train()
    assert runs.curve(tmp_path, "learning_rate") == pytest.approx([0.01, 0.005, 0.0025])
    assert "scheduler or optimizer that was passed in" in capsys.readouterr().err


def test_a_custom_criterion_takes_the_stock_path(folders, tmp_path):
    class Doubled(paddle.nn.Layer):
        def forward(self, outputs, labels):
            return (
                2 * paddle.nn.functional.cross_entropy(outputs[0], labels, reduction="sum") / (labels >= 0).sum().item()
            )

    model = load_model(folders["t5"])
    trainer = Seq2SeqTrainer(model=model, args=arguments(tmp_path), criterion=Doubled())
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(2 * mean_loss(model, ROWS), rel=1e-5)
