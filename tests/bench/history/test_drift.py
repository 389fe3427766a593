"""Which ratios are multiplied, and how often the verdict is right, on planted histories."""

import math
import re
from datetime import timedelta

import numpy as np
import pytest

from benchmarks import drift_simulated as simulated
from paddle_trainers.bench.gate.job_name import BUILTIN_JOB
from paddle_trainers.bench.history.entries import Ancestor, Figure, Result, Side
from paddle_trainers.bench.history.page import render_history
from paddle_trainers.bench.history.sentences import terminal_summary
from paddle_trainers.bench.history.series import accept_drifts, judge_history


def history(*comparisons, error=0.003, **fields):
    """From (base, candidate, ratio), oldest first."""
    return [
        Result(
            id=str(number),
            time=simulated.START + timedelta(hours=number),
            job="job",
            workload="",
            base=Side(commit=base, runs=5, figures={}),
            candidate=Side(commit=candidate, runs=5, figures={}),
            ratios={"step time": Figure(value=ratio, standard_error=error)},
            **fields,
        )
        for number, (base, candidate, ratio) in enumerate(comparisons)
    ]


def chain(ratios):
    return [(f"c{number}", f"c{number + 1}", ratio) for number, ratio in enumerate(ratios)]


def trend(entries):
    (series,) = judge_history(entries, {"step time": 0.05})
    return series.trends[0]


def ratio_of(move):
    return math.exp(move.change.size)


def accept(entries):
    return accept_drifts(judge_history(entries, {"step time": 0.05}))


CREEP = chain([1.04] * 5)


@pytest.mark.parametrize(
    ("comparisons", "total"),
    [
        pytest.param(CREEP, 1.04**5, id="one after the other"),
        pytest.param([CREEP[index] for index in (1, 0, 4, 2, 3)], 1.04**5, id="jobs that finish out of order"),
        pytest.param([*CREEP, CREEP[0]], 1.04**5, id="a rerun of an old commit"),
        pytest.param([("main", f"pull {number}", 1.04) for number in range(6)], 1.04, id="pull requests on one base"),
        pytest.param([("a", "b", 1.04)] * 5, 1.04, id="reruns"),
        pytest.param([("a", "b", 1.02), ("a", "b", 1 / 1.02)], 1, id="reruns are averaged"),
        pytest.param([("a", "a", 1.04)] * 5, 1.04, id="uncommitted edits"),
        pytest.param([(None, None, 1.04)] * 5, 1.04, id="unknown commits"),
        pytest.param([("a", "refused", 1.5), ("a", "b", 1.01)], 1.01, id="a pull request that was refused"),
        pytest.param([("a", "refused", 1.5), ("b", "c", 1.01)], 1.01, id="and then an unknown base"),
        pytest.param([("v1", f"c{number}", 1.04**number) for number in range(1, 6)], 1.04**5, id="one fixed base"),
        pytest.param([("a", "b", 1.2), ("b", "a", 1 / 1.2)], 1, id="a rollback"),
    ],
)
def test_only_ratios_along_one_line_of_commits_are_multiplied(comparisons, total):
    found = trend(history(*comparisons))
    assert (ratio_of(found.total) if found.total else 1) == pytest.approx(total)
    assert found.drifted == (total > 1.1)


def test_nothing_builds_on_an_edited_checkout():
    results = history(("a", "b", 1.5), ("b", "c", 1.01))
    results[0].candidate.dirty = True
    assert ratio_of(trend(results).total) == pytest.approx(1.01)


def test_a_gap_is_crossed_from_the_nearest_ancestor():
    results = history(("a", "b", 1.1), ("a", "refused", 2), ("d", "e", 1.1))
    results[2].follows = Ancestor(commit="b", distance=2)
    found = trend(results)
    assert (ratio_of(found.total), found.gaps) == (pytest.approx(1.21), 1)


def test_a_speedup_does_not_pay_for_a_later_creep():
    found = trend(history(*chain([1, 0.5, 1, 1, *[1.04] * 5])))
    assert found.drifted
    assert ratio_of(found.rise) == pytest.approx(1.04**5)
    assert (found.rise.start.commit, found.rise.end.commit) == ("c4", "c9")


def test_a_slowdown_stays_red_until_it_is_mended():
    assert trend(history(*chain([1.2, *[1] * 200]))).drifted
    assert not trend(history(*chain([1.2, 1, 1, 1 / 1.2, 1]))).drifted


@pytest.mark.parametrize(("chained", "direct"), [(1.04, 1.0), (1.0, 1.2)])
def test_a_direct_comparison_overrules_the_chain(chained, direct):
    found = trend(history(*chain([chained] * 5), ("c0", "c5", direct), ("c5", "c6", 1)))
    assert (ratio_of(found.total), found.drifted) == (pytest.approx(direct), direct > 1)


@pytest.mark.parametrize(
    ("later", "drifted"),
    [
        ([], False),
        ([("c5", "c6", 1.04)], False),
        ([("c5", "c6", 1.04), ("c6", "c7", 1.04)], True),
        ([("c0", "c6", 1.04**5)], False),
        ([("c0", "c6", 1.04**8)], True),
        ([("c4", "c5 as it was merged", 1.04)], False),
    ],
)
def test_drift_counts_from_the_accepted_result(later, drifted):
    results = history(*CREEP, *later)
    assert trend([*results, *accept(results[:5])]).drifted == drifted


def test_change_points_are_the_planted_commits():
    ratios = [1.0] * 60
    ratios[19] = 1.15
    ratios[44] = 0.9
    changes = trend(simulated.comparisons(ratios, 0.01, np.random.default_rng(0))).changes
    assert [(move.start.number, move.end.number) for move in changes] == [(19, 20), (44, 45)]
    assert [ratio_of(move) for move in changes] == pytest.approx([1.15, 0.9], abs=0.02)


def test_change_points_against_one_fixed_base():
    changes = trend(history(*[("v1", f"c{number}", 1.2 if number >= 6 else 1) for number in range(10)])).changes
    assert [(move.start.commit, move.end.commit) for move in changes] == [("c5", "c6")]


def test_runs_with_no_base_drift_and_can_be_accepted():
    results = simulated.lone_runs([1] * 10 + [1.2] + [1] * 9, 0.01, np.random.default_rng(0))
    assert [move.end.number for move in trend(results).changes] == [11]
    assert not trend(results[:11]).drifted  # one slow result may be a busy machine
    assert trend(results[:12]).drifted
    assert not trend([*results, *accept(results[:12])]).drifted


def test_raw_figures_of_another_machine_are_no_drift():
    results = simulated.lone_runs([1] * 10 + [2] + [1] * 9, 0.01, np.random.default_rng(0))
    for result in results[10:]:
        result.setup = "a slower runner"
    assert not trend(results).drifted


@pytest.mark.parametrize(
    ("measure", "ratios", "noise", "fewest", "most"),
    [
        (simulated.comparisons, [1] * 150, 0.05, 0, 1),  # their plain product is over 1.05 nearly half of the time
        (simulated.comparisons, simulated.creep(5), 0.02, 39, 40),
        (simulated.comparisons, simulated.creep(100, every=20), 0.01, 38, 40),
        (simulated.lone_runs, [1] * 100, 0.05, 0, 1),
        (simulated.lone_runs, simulated.creep(50, every=5), 0.02, 38, 40),
    ],
)
def test_alarms_in_forty_simulated_histories(measure, ratios, noise, fewest, most):
    generator = np.random.default_rng(1)
    assert fewest <= sum(simulated.drifted(measure(ratios, noise, generator)) for _ in range(40)) <= most


def test_a_rise_beyond_the_limit_that_may_be_noise_is_not_shown_as_a_pass():
    judged = judge_history(history(*chain([1.04] * 3), error=0.05), {"step time": 0.05})
    page = render_history("history.jsonl", judged)
    assert not judged[0].drifted
    assert "verdict unclear" in page and "finding unclear" in page
    assert "--candidate COMMAND" in page

    for job, flags in [("mine", " --candidate 'sh \"a b\"'"), (BUILTIN_JOB, "")]:
        changes = {"job": job, "command": 'sh "a b"' if flags else None}
        results = [result.model_copy(update=changes) for result in judged[0].results]
        summary = terminal_summary(judge_history(results, {"step time": 0.05}))
        assert re.search(rf"bench ab --base-ref \w+{flags}\n", summary)
