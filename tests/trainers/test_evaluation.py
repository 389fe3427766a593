import gc
import math
import tracemalloc

import numpy as np
import pytest

from paddle_trainers import load_model, load_tokenizer
from paddle_trainers.framework import paddle
from paddle_trainers.metrics import compute_metrics, compute_metrics_not_do_generation
from tests import tiny
from tests.runs import json_lines
from tests.trainers.support import collate, make_trainer, reference_loss

ROWS = tiny.token_rows([2, 60, 7, 1, 15])


def likeliest(model, ids):
    return model(paddle.to_tensor([ids]))[0][0].argmax(-1).tolist()


def greedy(model, prompt, limit):
    """Without a cache or a batch."""
    new = []
    while len(new) < limit and 0 not in new:
        new.append(likeliest(model, prompt + new)[-1])
    return new


@pytest.mark.parametrize("fast", [True, False])
def test_loss_and_accuracy_do_not_depend_on_the_batch_size_or_on_smoothing(tiny_llama, tmp_path, fast):
    model = load_model(tiny_llama)
    rows = [{**row, "labels": row["labels"][:-1] + likeliest(model, row["input_ids"])[-1:]} for row in ROWS]
    pairs = [pair for row in rows for pair in zip(likeliest(model, row["input_ids"]), row["labels"], strict=True)]
    loss, accuracy = reference_loss(model, rows), np.mean([guess == label for guess, label in pairs if label != -100])
    for size, scorer in [(1, None), (2, compute_metrics_not_do_generation), (8, None)]:
        own, options = {"fast_path": fast, "label_smoothing": 0.3}, {"compute_metrics": scorer}
        metrics = make_trainer(model, tmp_path, rows, own=own, trainer=options, per_device_eval_batch_size=size)[
            0
        ].evaluate()
        found = [metrics[key] for key in ("eval_loss", "eval_ppl", "eval_accuracy")]
        assert found == pytest.approx([loss, math.exp(loss), accuracy], rel=1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_loss_only_and_teacher_forcing_modes(tiny_llama, tmp_path, fast):
    trainer, _ = make_trainer(tiny_llama, tmp_path, own={"fast_path": fast}, per_device_eval_batch_size=2)
    batch = collate(ROWS)
    loss, nothing, neither = trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)
    assert (nothing, neither) == (None, None) and float(loss) == pytest.approx(
        reference_loss(trainer.model, ROWS), abs=1e-5
    )
    _, ids, labels = trainer.prediction_step(trainer.model, batch, prediction_loss_only=False)
    assert ids.shape == [*batch["labels"].shape, 1] and labels.tolist() == batch["labels"].tolist()
    for predictions in (ids.numpy(), trainer.predict(ROWS).predictions):
        for row, predicted in zip(ROWS, predictions, strict=True):
            assert predicted[: len(row["input_ids"]), 0].tolist() == likeliest(trainer.model, row["input_ids"])


@pytest.mark.parametrize("fast", [True, False])
def test_generation_mode_with_the_originals_batches(tiny_llama, tmp_path, fast):
    random, model = np.random.RandomState(1), load_model(tiny_llama)
    rows = [
        {"input_ids": random.randint(2, 258, n).tolist(), "labels": [*random.randint(2, 258, 4).tolist(), 0]}
        for n in (3, 40, 9)
    ]
    joined = [
        {"input_ids": r["input_ids"] + r["labels"][:-1], "labels": [-100] * (len(r["input_ids"]) - 1) + r["labels"]}
        for r in rows
    ]
    tokenizer = load_tokenizer(tiny_llama)
    for size in (1, 2):
        options = {
            "do_generation": True,
            "tokenizer": tokenizer,
            "data_collator": lambda rows: collate(rows, left=True),
        }
        own = {"fast_path": fast, "tgt_length": 12}
        output = make_trainer(model, tmp_path, own=own, trainer=options, per_device_eval_batch_size=size)[0].predict(
            rows
        )
        assert [ids[ids != -100].tolist() for ids in output.predictions] == [
            greedy(model, row["input_ids"], 12) for row in rows
        ]
        assert output.label_ids.tolist() == [row["labels"][:-1] for row in rows]
        assert output.metrics["test_loss"] == pytest.approx(reference_loss(model, joined), abs=1e-5)
        records = json_lines(tmp_path / "test_output.json")
        expected = compute_metrics([record["output"] for record in records], [record["tgt"] for record in records])
        assert {name: output.metrics[f"test_{name}"] for name in expected} == expected


def test_memory_does_not_grow_with_the_rows(tiny_llama, tmp_path):
    from paddle.base import core

    def peaks(count):
        rows = [{"input_ids": [5] * 200, "labels": [6] * 200}] * count
        gc.collect()  # or an earlier test's tensor may be freed in between
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        before = core.host_memory_stat_current_value("Allocated", 0)
        tracemalloc.start()
        trainer.evaluate(rows)
        python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([core.host_memory_stat_peak_value("Allocated", 0) - before, python])

    trainer, _ = make_trainer(tiny_llama, tmp_path, per_device_eval_batch_size=4)
    peaks(4)
    # Paddle itself leaks about 50 bytes for each tensor made from an array. Keeping one id a token would add 1 MB.
    few, many, most = peaks(20), peaks(200), peaks(800)
    assert 0 < few[0] == many[0] == most[0] and most[1] - many[1] < 500_000
