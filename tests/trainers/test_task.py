import json

import numpy as np
import pytest
from sklearn.metrics import f1_score

from paddle_trainers import FinetuneArguments, LlamaTrainer, TaskTrainer, UserError, add_head, load_model
from paddle_trainers.cli.main import main
from tests import runs, tiny, tiny_tasks

# The kind of data, and the settings.
TASKS = {
    "single_label": ("single_label", {"task": "classification", "label_smoothing": 0.1}),
    "multi_label": ("multi_label", {"task": "classification", "pooling": "mean"}),
    "regression": ("regression", {"task": "classification"}),
    "pointwise": ("group", {"task": "reranker", "max_negatives": 2}),
    "listwise": ("group", {"task": "reranker", "loss_type": "listwise", "max_negatives": 2}),
    "cosine": ("pair", {"task": "embedding", "matryoshka_sizes": [8, 32]}),
    "contrastive": ("pair", {"task": "embedding", "loss_type": "contrastive"}),
    "infonce": ("group", {"task": "embedding", "in_batch_negatives": False, "max_negatives": 2}),
    "span": ("question", {"task": "span_qa", "max_length": 32, "doc_stride": 5}),
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_tasks.write_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def task_job(job, bert, tmp_path):
    def settings(name, **sizes):
        kind, own = TASKS[name]
        data = tiny_tasks.write_data(tmp_path / "data", kind, **sizes)
        shared = {key: value for key, value in job.items() if key != "tgt_length"}
        return {**shared, "model_name_or_path": bert, "dataset_name_or_path": data, "do_eval": True, **own}

    return settings


@pytest.mark.parametrize("name", TASKS)
def test_accumulation_and_the_path_change_no_figure(name, task_job, tiny_llama, tmp_path):
    job = task_job(name) | ({"model_name_or_path": tiny_llama} if list(TASKS).index(name) % 3 == 1 else {})
    split = runs.finetune(job, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "per_device_eval_batch_size": 2}
    whole = runs.finetune(job, **sizes, fast_path=False, output_dir=tmp_path / "whole")
    assert runs.curve(split, "loss", "grad_norm") == pytest.approx(runs.curve(whole, "loss", "grad_norm"), rel=2e-3)
    assert runs.curve(split, "accuracy") == runs.curve(whole, "accuracy")
    assert bool(runs.curve(split, "accuracy")) == (name not in ("regression", "cosine", "contrastive"))
    assert runs.scores(split) == pytest.approx(runs.scores(whole), abs=2e-3)
    assert not runs.curve(split, "ppl") and "eval_ppl" not in runs.scores(split)


@pytest.mark.parametrize(
    ("name", "metric"),
    [("single_label", "accuracy"), ("multi_label", "macro_f1"), ("regression", "spearman"), ("span", "exact_match")],
)
def test_a_toy_task_is_learnt_and_the_run_reloads(name, metric, task_job, tmp_path):
    job = task_job(name, train=200, dev=30) | {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}
    run = runs.finetune(job, num_train_epochs=4, learning_rate=5e-3, logging_steps=100)
    assert runs.scores(run)[f"eval_{metric}"] > 0.9
    assert main(["export", str(run), "--to", str(tmp_path / "export")]) == 0
    for model in (run, tmp_path / "export"):
        again = runs.finetune(job, do_train=False, model_name_or_path=model, output_dir=f"{model}-again")
        assert runs.scores(again) == pytest.approx(runs.scores(run))


def test_labels_are_kept_reported_and_predicted_in_order(task_job, capsys):
    dev = [*tiny_tasks.rows("single_label", 6, 1), {"text": "the boat", "label": "pink"}]
    test = [{"id": 7, "text": "the door is red"}, {"text": "blue " * 99, "label": "blue"}, {"text": "old"}]
    run = runs.finetune(task_job("single_label", dev=dev, test=test), do_predict=True)
    out, err = capsys.readouterr()
    assert "single-label classification into 3 labels" in out
    assert "dev: 1 label that the model was not trained on, used 1 time: 'pink'" in err
    assert load_model(run).labels == ["blue", "green", "red"]
    wanted, found = [row["label"] for row in dev], [x["prediction"] for x in runs.json_lines(run / "eval_output.json")]
    assert runs.scores(run)["eval_accuracy"] == np.mean(np.array(wanted) == found)
    assert runs.scores(run)["eval_macro_f1"] == pytest.approx(f1_score(wanted, found, average="macro"))
    records = runs.json_lines(run / "test_output.json")
    assert [{k: v for k, v in x.items() if k not in ("prediction", "probability")} for x in records] == test
    assert runs.scores(run)["test_accuracy"] == (records[1]["prediction"] == "blue")


@pytest.mark.parametrize(
    ("name", "test", "key"),
    [
        ("pointwise", [{"query": "red", "documents": ["red", "blue", "hill"]}], "scores"),
        ("infonce", [{"text": "red"}, {"text": "the blue hill"}], "embedding"),
        ("cosine", [{"text_a": "red", "text_b": "red"}], "similarity"),
        ("span", [{"question": "what?", "context": "the old pub"}], "prediction"),
        ("multi_label", [{"text": "red"}], "probabilities"),
    ],
)
def test_rows_without_labels_are_predicted(name, test, key, task_job):
    run = runs.finetune(task_job(name, test=test), do_predict=True, do_eval=False, max_steps=1)
    records = runs.json_lines(run / "test_output.json")
    assert all(row.items() <= x.items() or name == "span" for row, x in zip(test, records, strict=True))
    assert not runs.scores(run)
    value = records[-1][key]
    assert {
        "scores": lambda: records[0]["ranking"] == np.argsort(value)[::-1].tolist(),
        "embedding": lambda: len(value) == 32 and np.linalg.norm(value) == pytest.approx(1),
        "similarity": lambda: value == pytest.approx(1),
        "prediction": lambda: value and "the old pub".startswith(value, records[0]["start"]),
        "probabilities": lambda: list(value) == ["blue", "green", "red"],
    }[key]()


@pytest.mark.parametrize("changes", [{"lora": True}, {"reranker_head": "yes_no", "yes_no_tokens": ["y", "n"]}])
def test_a_llama_reranker_resumes_and_exports(changes, task_job, tiny_llama, tmp_path):
    job = task_job("listwise") | {"model_name_or_path": tiny_llama, "save_steps": 4, **changes}
    whole = runs.finetune(job)
    resumed = runs.finetune(job, output_dir=tmp_path / "resumed", resume_from_checkpoint=whole / "checkpoint-4")
    assert runs.weight_gap(whole, resumed) == 0
    assert main(["export", str(whole), "--to", str(tmp_path / "export")]) == 0
    plain = task_job("listwise") | {"do_train": False, "output_dir": tmp_path / "again", "overwrite_output_dir": True}
    sources = [{"model_name_or_path": whole}, {"model_name_or_path": tmp_path / "export"}]
    for source in sources + [{"model_name_or_path": tiny_llama, "lora_path": whole}] * ("lora" in changes):
        assert runs.scores(runs.finetune(plain, **source)) == pytest.approx(runs.scores(whole), abs=1e-5)


def test_a_llama_answers_questions_and_may_find_no_answer(task_job, tiny_llama):
    rows = [
        {"question": "?", "context": f"{a} {b}", "answers": [b] * (b == "red")} for a in "xyz" for b in ("red", "ok")
    ]
    job = task_job("span", train=rows, dev=rows) | {"model_name_or_path": tiny_llama, "gradient_accumulation_steps": 1}
    run = runs.finetune(job, per_device_train_batch_size=6, num_train_epochs=20, learning_rate=0.01)
    assert [x["prediction"] for x in runs.json_lines(run / "eval_output.json")] == ["red", ""] * 3
    assert runs.scores(run)["eval_exact_match"] == 1


def test_a_trained_head_is_kept_only_while_it_has_the_labels(task_job, tmp_path, capsys):
    first = runs.finetune(task_job("single_label"), max_steps=1)
    for number, (labels, wanted) in enumerate(
        {("red", "blue"): ["blue", "green", "red"], ("red", "x"): ["red", "x"]}.items()
    ):
        job = task_job("single_label", train=[{"text": "old", "label": label} for label in labels])
        run = runs.finetune(job, model_name_or_path=first, output_dir=tmp_path / str(number), learning_rate=0)
        assert load_model(run).labels == wanted
        assert ("gets a new one" in capsys.readouterr().err) == bool(number)
    assert runs.weight_gap(first, tmp_path / "0") == 0


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("single_label", {"loss_type": "listwise"}, "loss_type is for task=dpo or reranker or embedding"),
        ("single_label", {"chat_template": "default"}, "chat_template is for task=causal_lm"),
        ("single_label", {"do_train": False}, "no trained head"),
        ("single_label", {"metric_for_best_model": "macro_f"}, "Did you mean 'eval_macro_f1'"),
        ("single_label", {"problem_type": "regression", "label_smoothing": 0}, "does not fit a regression"),
        ("single_label", {"sequence_parallel_size": 2}, "does not divide the 1 process"),
        ("single_label", {"max_length": 2}, "no room for text"),
        ("single_label", {"task": "span_qa", "label_smoothing": 0}, "needs question and context"),
        ("regression", {"label_smoothing": 0.1}, "label_smoothing is for"),
        ("regression", {"recompute": True, "fast_path": False}, "recompute needs the fast path"),
        ("pointwise", {"loss_temperature": 2}, "the loss is pointwise"),
        ("pointwise", {"reranker_head": "yes_no"}, "this is an encoder"),
        ("listwise", {"max_negatives": 0}, "nothing to compare"),
        ("cosine", {"max_score": 0.5}, "has the score 1"),
        ("cosine", {"loss_type": "infonce"}, "needs rows of a query"),
        ("cosine", {"matryoshka_sizes": [33]}, "vectors have 32"),
        ("span", {"no_answer_threshold": 1}, "Set allow_no_answer"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(name, changes, words, task_job, capsys):
    runs.finetune(task_job(name), status=2, **changes)
    assert words in capsys.readouterr().err


def test_a_users_own_rows_and_collator(bert, tmp_path):
    from paddlenlp.data import DataCollatorWithPadding

    from paddle_trainers import load_tokenizer

    tokenizer, model = load_tokenizer(bert), add_head(load_model(bert), "single_label", tiny_tasks.COLOURS)
    rows = [
        {**tokenizer(x["text"]), "labels": model.labels.index(x["label"])} for x in tiny_tasks.rows("single_label", 9)
    ]
    args = FinetuneArguments(output_dir=str(tmp_path), max_steps=2, threads=1, report_to=["none"])
    trainer = TaskTrainer(model, args=args, train_dataset=rows, data_collator=DataCollatorWithPadding(tokenizer))
    trainer.train()
    logits, labels, metrics = trainer.predict(rows)
    np.testing.assert_allclose(logits, [model([row["input_ids"]]).numpy()[0] for row in rows], atol=1e-5)
    assert metrics["test_accuracy"] == (logits.argmax(axis=1) == labels).mean()
    with pytest.raises(UserError, match="from 0 to 2"):
        trainer.evaluate([{**rows[0], "labels": 3}])
    with pytest.raises(UserError, match="use TaskTrainer"):
        LlamaTrainer(model=model, args=args)


@pytest.mark.parametrize("changes", [{}, {"fast_path": False}, {"zero_padding": True}])
def test_a_language_models_accuracy_by_whole_sequences(changes, job, tmp_path):
    """After learning that `a` is followed by `x`, a row with `xq` has right tokens, but is not right."""
    rows = [{"src": "a", "tgt": "x"}] * 3
    learnt = runs.finetune(job, dataset_name_or_path=tiny.write_data(tmp_path / "one", rows, rows), num_train_epochs=15)
    data = tiny.write_data(tmp_path / "two", *[[*rows, {"src": "a", "tgt": "xq"}]] * 2)
    job |= {"model_name_or_path": learnt, "dataset_name_or_path": data, "learning_rate": 0, "do_eval": True, **changes}
    run = runs.finetune(job, accuracy_unit="sequence", max_steps=1, output_dir=tmp_path / "rows")
    assert (
        runs.curve(run, "accuracy") == [json.loads((run / "all_results.json").read_text())["eval_accuracy"]] == [0.75]
    )
