"""Four ranks against one process: sequence parallelism, alone and beside data parallelism, and in-batch negatives."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from paddle_trainers import add_adapter, load_model, save_adapter
from paddle_trainers.parallel.sequence import SequenceParallelGroup, SequenceShard
from paddle_trainers.timing import StepClock
from tests import runs, tiny, tiny_tasks
from tests.adapters.support import randomise
from tests.parallel.sequence_worker import keeping_gradients
from tests.references import family_cases

RANKS, ROWS = 4, 4
# The kind of data, how many ranks share a sequence, and the other settings.
CASES = {
    "lm": (None, 2, {"label_smoothing": 0.1, "eval_with_do_generation": True, "tgt_length": 4}),
    "lm_packed": (None, 4, {"zero_padding": True, "max_length": 96, "recompute": True, "accuracy_unit": "sequence"}),
    "lm_lora": ("short", 4, {"lora": True}),
    "multi_label": ("multi_label", 2, {"task": "classification", "head_depth": 2}),
    "regression": ("regression", 4, {"task": "classification", "pooling": "mean", "lora": True}),
    "listwise": ("group", 2, {"task": "reranker", "loss_type": "listwise", "max_negatives": 2}),
    "infonce": ("group", 2, {"task": "embedding", "max_negatives": 1}),
    "span": ("question", 4, {"task": "span_qa"}),
    "fusion": ("single_label", 2, {"task": "classification"}),
    "infonce_unsplit": ("group", 1, {"task": "embedding", "max_negatives": 1, "matryoshka_sizes": [8, 48]}),
    "online_unsplit": ("pair", 1, {"task": "embedding", "loss_type": "online_contrastive"}),
    **{family: (None, 2, {}) for family in family_cases.CASES},
}


def data_of(kind, folder):
    """Five training rows: the second step has one, so some ranks have none."""
    if kind == "short":  # fewer tokens than ranks
        return tiny.write_data(folder, *[[{"src": src, "tgt": "x"} for src in ("a", "bc", "d", "efg", "h")]] * 2)
    return tiny_tasks.write_data(folder, kind, 5, 3) if kind else tiny.write_data(folder, 5, 3)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Each case's settings, once four ranks have run them all. The model has 3 key/value heads."""
    root, jobs = tmp_path_factory.mktemp("sequence"), {}
    model = tiny.write_model(root / "model", num_attention_heads=6, num_key_value_heads=3)
    members = randomise(add_adapter(add_adapter(load_model(model), "a"), "b", "double_seq_bn"), 0.05)
    for name in "ab":
        save_adapter(members, root / name, name)
    shared = {"model_name_or_path": model, "do_train": True, "do_eval": True, "max_steps": 2, "logging_steps": 1}
    shared |= {"learning_rate": 1e-3, "adam_epsilon": 1e-3, "threads": 1, "report_to": "none"}
    for name, (kind, size, own) in CASES.items():
        split = {"sequence_parallel_size": size, "per_device_train_batch_size": ROWS * size // RANKS}
        places = {"dataset_name_or_path": data_of(kind, root / f"{name}-data"), "output_dir": root / name}
        jobs[name] = {**shared, **own, **split, **places, "per_device_eval_batch_size": 1}
    for family in family_cases.CASES:
        jobs[family]["model_name_or_path"] = family_cases.write_model(root / f"{family}-model", family)
    jobs["fusion"]["fuse_adapters"] = [root / "a", root / "b"]
    (root / "jobs.json").write_text(json.dumps(list(jobs.values()), default=str))
    command = [*runs.launcher(RANKS, root / "log"), Path(__file__).with_name("sequence_worker.py"), root / "jobs.json"]
    environment = {**os.environ, "PYTHONPATH": str(runs.ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, "".join(log.read_text()[-2000:] for log in (root / "log").glob("workerlog.*"))
    assert "Each sequence is split over 4 ranks." in done.stdout
    return jobs


@pytest.mark.parametrize("name", CASES)
def test_loss_gradients_and_scores_are_those_of_one_process(name, launched, tmp_path):
    split, whole = launched[name]["output_dir"], {"sequence_parallel_size": 1, "per_device_train_batch_size": ROWS}
    alone = keeping_gradients({**launched[name], **whole, "output_dir": tmp_path})
    assert runs.curve(split, "loss", "grad_norm") == pytest.approx(runs.curve(alone, "loss", "grad_norm"), rel=1e-4)
    assert runs.curve(split, "accuracy") == runs.curve(alone, "accuracy")
    found, wanted = (np.load(run / "gradients.npz") for run in (split, alone))
    assert len(wanted) > 10
    noise = 2e-4 if name in family_cases.CASES else 1e-5  # their gradients reach 10
    for key in {*found, *wanted}:
        np.testing.assert_allclose(found.get(key, 0), wanted.get(key, 0), atol=noise, rtol=1e-4, err_msg=key)
    assert runs.scores(split) == pytest.approx(runs.scores(alone), rel=1e-4, abs=1e-5)
    tokens = (json.loads((run / "benchmark.json").read_text())["steps"]["real_tokens"] for run in (split, alone))
    assert next(tokens) == next(tokens)
    for file in alone.glob("*_output.json"):
        assert len(runs.json_lines(split / file.name)) == len(runs.json_lines(file)) == 3


@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_shares_cover_each_token_once_with_equal_causal_work(size):
    random = np.random.RandomState(size)
    for _ in range(20):
        lengths = random.randint(1, 70, random.randint(1, 5))
        shares = [SequenceShard(lengths, SequenceParallelGroup(size, rank, None), StepClock()) for rank in range(size)]
        real = np.concatenate([share.tokens[share.real] for share in shares])
        assert sorted(real) == list(range(lengths.sum()))
        gathered = np.concatenate([share.tokens for share in shares])
        assert gathered[shares[0].locate(None)[1]].tolist() == list(range(lengths.sum()))
        assert len({int((share.queries.lengths * share.keys.lengths).sum()) for share in shares}) == 1
