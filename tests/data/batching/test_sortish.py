import re

import numpy as np
import pytest

from paddle_trainers.data.batching.batches import Collator
from paddle_trainers.data.batching.loaders import PlannedSteps, StreamSteps
from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.data.batching.seq2seq import Seq2SeqCollator
from paddle_trainers.errors import UserError
from tests import runs


@pytest.mark.parametrize("seed", range(25))
def test_every_row_comes_once_however_the_step_is_split_or_resumed(seed):
    random = np.random.RandomState(seed)
    (size, accumulation, ranks), rows = random.randint(1, 4, 3), random.randint(1, 900)
    lengths, whole = random.randint(1, 60, rows), Plan(size * accumulation * ranks, seed=seed)
    steps = list(whole.epoch(rows, 1, 0, lengths))
    assert sorted(row for step in steps for row in step) == list(range(rows))
    assert all(len(step) == whole.rows_per_step for step in steps[:-1])
    plans = [Plan(size, accumulation, ranks, rank, seed) for rank in range(ranks)]
    first = random.randint(len(steps))
    assert all(list(plan.epoch(rows, 1, first, lengths)) == steps[first:] for plan in plans)
    assert sorted(row for plan in plans for batch in plan.deal(steps[first]) for row in batch) == sorted(steps[first])


def test_steps_are_alike_inside_and_come_in_a_seeded_random_order():
    lengths = np.random.RandomState(0).randint(1, 200, 2000)
    steps = list(Plan(8, seed=1).epoch(2000, 0, 0, lengths))
    assert np.mean([np.ptp(lengths[step]) for step in steps]) < 6  # about 155 in random order
    means = [lengths[step].mean() for step in steps]
    assert abs(np.corrcoef(means[:-1], means[1:])[0, 1]) < 0.2
    for other in (Plan(8, seed=2).epoch(2000, 0, 0, lengths), Plan(8, seed=1).epoch(2000, 1, 0, lengths)):
        assert not {frozenset(step) for step in steps} & {frozenset(step) for step in other}


def test_drop_last_does_not_always_drop_the_shortest_rows():
    plan = Plan(4, drop_last=True)
    assert {row for epoch in range(9) for step in plan.epoch(11, epoch, 0, np.arange(11)) for row in step} == {
        *range(11)
    }


def test_the_reported_padding_is_that_of_the_batches(capsys):
    random = np.random.RandomState(0)
    rows = [{"input_ids": [5] * (n + random.randint(9)), "labels": [5] * n} for n in random.randint(1, 50, 203)]

    def padding(sortish):
        plan = Plan(4, 2, sortish=sortish)
        batches = PlannedSteps(rows, Seq2SeqCollator(Collator(0)), plan, lambda: 0, lambda: None)
        cells = np.concatenate([batch[key].ravel() for batch in batches if batch for key in ("input_ids", "labels")])
        return f"{np.mean(cells != 5):.1%}"

    measured = [padding(True), padding(False)]
    assert re.findall(r"[\d.]+%", capsys.readouterr().out) == measured
    assert float(measured[0][:-1]) < float(measured[1][:-1]) / 3


def test_a_stream_cannot_be_sorted():
    with pytest.raises(UserError, match="sortish_sampler needs"):
        next(iter(StreamSteps(iter([{}]), dict, Plan(1, sortish=True), lambda: 0, lambda: None)))


def test_a_llama_run_takes_other_steps_and_will_not_resume_without_them(job, capsys):
    plain = runs.finetune(job, output_dir=job["output_dir"].with_name("plain"), max_steps=2)
    run = runs.finetune(job, sortish_sampler=True, max_steps=2, save_steps=1)
    assert runs.curve(run, "loss") != runs.curve(plain, "loss")
    assert capsys.readouterr().out.count("sortish_sampler:") == 1
    runs.finetune(job, status=2, max_steps=3)
    assert "sortish_sampler" in capsys.readouterr().err
