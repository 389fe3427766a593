import json

import pytest

from paddle_trainers import console
from paddle_trainers.errors import UserError
from paddle_trainers.optim.schedules import SCHEDULES, make_schedule, schedule_name
from tests.references import optim_cases as cases

DEFAULTS = {
    "learning_rate": cases.RATE,
    "total_steps": cases.TOTAL_STEPS,
    "warmup_steps": 0,
    "decay_ratio": 0.0,
    "num_cycles": None,
    "lr_end": 1e-7,
    "power": 1.0,
}


def rates(name, count=cases.TOTAL_STEPS + 1, **options):
    schedule = make_schedule(name, **DEFAULTS | options)
    found = []
    for _ in range(count):
        found.append(schedule())
        schedule.step()
    return found


@pytest.mark.parametrize("index", range(len(cases.SCHEDULES)))
def test_equals_transformers_step_for_step(index):
    name, warmup, options = cases.SCHEDULES[index]
    expected = json.loads(cases.RECORD.read_text())["schedules"][index]
    assert rates(name, warmup_steps=warmup, **options) == pytest.approx(expected, rel=1e-12, abs=1e-17)


def test_linear_ends_at_the_decay_ratio_and_stays():
    found = rates("linear", 8, learning_rate=1, total_steps=5, warmup_steps=2, decay_ratio=0.1)
    assert found == pytest.approx([0, 0.5, 1, 0.7, 0.4, 0.1, 0.1, 0.1])


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rate_rests_after_the_last_step(name):
    assert len(set(rates(name, 50)[cases.TOTAL_STEPS :])) == 1


@pytest.mark.parametrize("name", ["linear", "cosine", "cosine_w_restarts", "polynomial"])
def test_warm_up_may_fill_the_run(name):
    found = rates(name, 6, learning_rate=1, total_steps=4, warmup_steps=4, lr_end=0)
    assert found == pytest.approx([0, 0.25, 0.5, 0.75, 0, 0])


def test_constant_says_that_it_does_not_warm_up(capsys, monkeypatch):
    monkeypatch.setattr(console, "_noticed", set())
    rates("constant")
    assert capsys.readouterr().err == ""
    assert set(rates("constant", warmup_steps=3)) == {cases.RATE}
    assert "constant_w_warmup" in capsys.readouterr().err


def test_every_name_of_paddlenlp_gives_its_curve():
    from paddlenlp.trainer.trainer_utils import SchedulerType, get_scheduler

    for kind in SchedulerType:
        assert schedule_name(kind) == schedule_name(kind.value)
        theirs = get_scheduler(kind, cases.RATE, 3, cases.TOTAL_STEPS)
        expected = [cases.RATE * theirs.lr_lambda(step) for step in range(cases.TOTAL_STEPS + 1)]
        assert rates(kind, warmup_steps=3) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cosin", {}, "Did you mean 'cosine'"),
        ("linear", {"decay_ratio": 1.5}, "lr_decay_ratio is 1.5"),
        ("linear", {"warmup_steps": -1}, "warmup_steps is -1"),
        ("linear", {"learning_rate": float("inf")}, "learning_rate is inf"),
        ("cosine", {"num_cycles": 0}, "num_cycles is 0"),
        ("polynomial", {"lr_end": 1}, "lr_end is 1.*below learning_rate"),
        ("polynomial", {"power": -1}, "power is -1"),
    ],
)
def test_bad_settings_are_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        rates(name, **options)
