"""A run on several sources resumes exactly, and scores each as a run on it alone would."""

import random

import pytest

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.batching.loaders import EvaluationBatches
from paddle_trainers.data.text.prepare import prepare
from tests import runs, tiny, tiny_seq2seq, tiny_tasks
from tests.data.support import byte_tokenizer
from tests.faults import assert_same_run, stop_at

ROW_KINDS = {"classification": "single_label", "reranker": "group", "embedding": "pair", "span_qa": "question"}


def two_sources(folder, make_rows):
    for seed, (name, train, dev) in enumerate([("a", 5, 3), ("b", 2, 4)]):
        rows = make_rows(train + dev, seed)
        tiny.write_data(folder / name, rows[:train], rows[train:], rows[train:])
    return [f"{folder / 'a'}=1", f"{folder / 'b'}=1"]


@pytest.mark.parametrize("task", ["causal_lm", "seq2seq", *ROW_KINDS])
def test_each_source_is_scored_as_it_would_be_alone(task, job, tmp_path):
    job = {**job, "task": task, "do_eval": True, "per_device_eval_batch_size": 2, "max_steps": 2}
    if task in ROW_KINDS:
        del job["tgt_length"]
        job["model_name_or_path"] = tiny_tasks.write_encoder(tmp_path / "model")
        sources = two_sources(tmp_path, lambda count, seed: tiny_tasks.rows(ROW_KINDS[task], count, seed))
    else:
        job["eval_with_do_generation"] = True
        sources = two_sources(tmp_path, tiny.text_rows)
    if task == "seq2seq":
        job["model_name_or_path"] = tiny_seq2seq.write_model(tmp_path / "model", "t5")
    run = runs.finetune(job, dataset_name_or_path=sources)
    found = runs.scores(run)

    job |= {"model_name_or_path": run, "do_train": False}
    alone = {}
    for prefix, path in {
        "eval_a_": tmp_path / "a",
        "eval_b_": tmp_path / "b",
        "eval_": tmp_path / "?/dev.json",
    }.items():
        scores = runs.scores(runs.finetune(job, dataset_name_or_path=path, output_dir=tmp_path / prefix))
        alone |= {name.replace("eval_", prefix): value for name, value in scores.items()}
    assert found == pytest.approx(alone, rel=1e-4, abs=1e-5)
    assert found["eval_a_loss"] != found["eval_b_loss"]
    (records,) = run.glob("*_output.json")
    assert [record["source"] for record in runs.json_lines(records)] == list("aaabbbb")


def test_a_mix_resumes_exactly_and_a_source_can_choose_the_best_model(job, tmp_path, capsys):
    sources = two_sources(tmp_path, tiny.text_rows)
    job |= {"dataset_name_or_path": sources, "do_eval": True, "evaluation_strategy": "epoch", "save_strategy": "epoch"}
    job |= {"load_best_model_at_end": True, "metric_for_best_model": "b_loss"}
    whole = runs.finetune(job, output_dir=tmp_path / "whole")
    assert runs.results(whole)["eval_b_loss"] == min(runs.curve(whole, "eval_b_loss"))
    stop_at(4, job)
    runs.finetune(job, status=2, dataset_name_or_path=[sources[0], f"{tmp_path / 'b'}=2"])
    assert "train" in capsys.readouterr().err
    assert_same_run(whole, runs.finetune(job))


def test_ranks_share_out_every_row_once_in_batches_of_one_source(tmp_path):
    two_sources(tmp_path, tiny.text_rows)
    settings = DataSettings([str(tmp_path / "a"), str(tmp_path / "b")])
    dev = prepare(settings, byte_tokenizer(), ["dev"], seed=0, generation=False)["dev"]
    rng = random.Random(0)
    for _ in range(20):
        size, ranks = rng.randint(1, 5), rng.randint(1, 4)
        loaders = [EvaluationBatches(dev, lambda rows: {"rows": rows}, size, ranks, rank) for rank in range(ranks)]
        rounds = list(zip(*loaders, strict=True))
        batches = [(numbers, batch) for batches in rounds for numbers, batch in batches if numbers]
        assert len(rounds) == loaders[0].rounds
        assert [number for numbers, _ in batches for number in numbers] == list(range(7))
        assert all((numbers[0] < 3) == (numbers[-1] < 3) for numbers, _ in batches)
        tokens = [row["input_ids"].tolist() for _, batch in batches for row in batch["rows"]]
        assert tokens == [row["input_ids"].tolist() for row in dev]
