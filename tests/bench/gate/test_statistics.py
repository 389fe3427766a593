import numpy as np
import pytest
from scipy import stats

from benchmarks.gate_simulated import Scenario, trial
from paddle_trainers.bench.gate.ab import sample_pairs
from paddle_trainers.bench.gate.compare import Rules, compare
from paddle_trainers.bench.gate.intervals import estimate_difference, runs_needed
from tests.bench.fakes import run_of


def test_intervals_are_scipys():
    random = np.random.default_rng(0)
    base = random.normal(0, 1, 7)
    new = random.normal(1, 3, 7)
    few = random.normal(0, 2, 3)
    for ours, theirs in [
        (estimate_difference(base, new, paired=True), stats.ttest_rel(new, base)),
        (estimate_difference(base, few, paired=False), stats.ttest_ind(few, base, equal_var=False)),
        (estimate_difference(base, few[:1], paired=False), stats.ttest_ind(few[:1], base)),
    ]:
        assert ours.bounds(0.02) == pytest.approx(tuple(theirs.confidence_interval(0.98)))


def test_the_runs_it_would_take_do_settle_it_four_times_in_five():
    random = np.random.default_rng(0)
    first = stats.zscore(random.normal(size=4), ddof=1) * 0.1
    needed = runs_needed(estimate_difference(np.zeros(4), first, paired=True), 0.05, 0.05, 0)
    settled = stats.ttest_1samp(random.normal(0, 0.1, (needed, 4000)), 0.05).pvalue < 0.05
    assert settled.mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize(
    ("scenario", "verdict", "least"),
    [
        (Scenario("same"), "pass", 0.9),
        (Scenario("slower", 0.1), "regression", 0.95),
        (Scenario("same in bursts", bursts=True), "pass", 0.9),
        (Scenario("slower in bursts", 0.1, bursts=True), "regression", 0.9),
        (Scenario("the candidate's own jitter", candidate_jitter_rate=0.3), "regression", 0.95),
    ],
)
def test_simulated_jobs_get_the_right_verdict(scenario, verdict, least):
    random = np.random.default_rng(1)
    verdicts = [trial(random, scenario)[0] for _ in range(100)]
    assert verdicts.count(verdict) >= least * 100
    assert set(verdicts) <= {verdict, "unclear"}


def test_repeated_looks_keep_the_error_rate_at_the_tolerance_itself():
    """Judged at 95% on every look, a slowdown of exactly the tolerance would get a verdict about one time in five."""
    random = np.random.default_rng(2)
    verdicts = [trial(random, Scenario("limit", 0.05))[0] for _ in range(200)]
    assert verdicts.count("unclear") >= 0.93 * 200


def test_many_steps_do_not_stand_in_for_runs():
    comparison = compare([run_of([0.1] * 5000)], [run_of([0.2] * 5000)], Rules())
    speed = comparison.findings[0]
    assert (comparison.verdict, speed.ratio, speed.low, speed.runs_needed) == ("unclear", pytest.approx(2), None, 3)


def test_a_noisy_ratio_that_falls_on_the_limit_does_not_ask_for_endless_runs():
    candidate = [run_of([seconds] * 8) for seconds in (0.100, 0.105, 0.110)]
    speed = compare([run_of([0.1] * 8)] * 3, candidate, Rules(), looks=1).findings[0]
    assert speed.runs_needed < 20
    assert "if nothing changed" in speed.text


def steady_runs(stall=lambda run: []):
    times = np.outer([0.998, 1, 1.002, 1, 1], np.full(20, 0.1))
    for run, row in enumerate(times):
        row[stall(run)] *= 10
    return [run_of(row) for row in times]


@pytest.mark.parametrize(
    ("stall", "verdict", "ratio"),
    [
        pytest.param(lambda run: [7] if run == 2 else [], "pass", 1, id="one stall of the machine"),
        pytest.param(lambda run: [7], "regression", 1.45, id="one step that is always slow"),
        pytest.param(lambda run: [3 * run], "regression", 1.45, id="a stall somewhere in every run"),
    ],
)
def test_stalls(stall, verdict, ratio):
    comparison = compare(steady_runs(), steady_runs(stall), Rules())
    assert (comparison.verdict, comparison.findings[0].ratio) == (verdict, pytest.approx(ratio, abs=0.002))


def test_a_pass_that_rests_on_discounted_stalls_gives_the_plain_ratio_too():
    stalled = steady_runs(lambda run: [7] if run == 2 else [])
    (note,) = [note for note in compare(steady_runs(), stalled, Rules()).notes if "in full" in note]
    assert f"ratio is {1.45 ** (1 / 5):.3f}." in note
    assert not any("in full" in note for note in compare(stalled, steady_runs(), Rules()).notes)


def test_a_pass_against_a_single_run_says_what_it_cannot_see():
    assert any("single run" in note for note in compare(steady_runs()[:1], steady_runs(), Rules()).notes)


def test_a_stall_of_any_length_in_every_run_of_the_candidate_does_not_pass_at_the_first_look():
    def run_pair(number):
        times = np.full(20, 0.1)
        times[3 * number % 20] *= (2, 7, 15)[number % 3]
        return {"base": run_of([0.1] * 20), "candidate": run_of(times)}

    assert sample_pairs(run_pair, Rules())[0].verdict == "regression"


def test_two_runs_a_side_are_enough_to_discount_a_stall():
    stalled = steady_runs(lambda run: [7] if run == 1 else [])
    assert compare(steady_runs()[:2], stalled[:2], Rules()).findings[0].ratio == pytest.approx(1, abs=0.002)


def refills_of_any_length(random, changed):
    return 0.1 + (np.arange(20) % 10 == 9) * (0.65 if changed else 0.5) * random.lognormal(0, 0.5, 20)


def long_steps_anywhere(random, changed):
    return 0.1 + (random.permutation(20) < 5) * (0.15 if changed else 0.1)


def jitter_evened_out(random, changed):
    return np.full(20, 0.112) if changed else np.where(random.random(20) < 0.3, 0.14, 0.1)


def verdicts_on(job, trials=40):
    random = np.random.default_rng(4)

    def run(changed):
        stalls = np.where(random.random(20) < 0.01, random.uniform(2, 10, 20), 1)
        return run_of(job(random, changed) * stalls * random.lognormal(0, 0.03) * random.lognormal(0, 0.08, 20))

    def run_pair(number):
        return {"base": run(changed=False), "candidate": run(changed=True)}

    return [sample_pairs(run_pair, Rules())[0].verdict for _ in range(trials)]


@pytest.mark.parametrize("job", [refills_of_any_length, long_steps_anywhere])
def test_a_tenth_more_time_in_irregular_steps_is_not_taken_for_the_machines(job):
    assert verdicts_on(job).count("pass") <= 1


def test_the_bases_own_jitter_does_not_count_against_a_steady_candidate():
    verdicts = verdicts_on(jitter_evened_out)
    assert verdicts.count("pass") >= 0.8 * len(verdicts)
    assert "regression" not in verdicts


def test_a_burst_on_the_longest_step_does_not_change_the_time_of_a_run():
    times = np.tile([1.0] + [0.1] * 19, (2, 5, 1))
    times[:, 2, 0] *= 4
    base, candidate = ([run_of(row) for row in side] for side in times)
    base_seconds, _ = np.sum(list(compare(base, candidate, Rules(), looks=1).phases.values()), axis=0)
    assert base_seconds == pytest.approx((1 + 19 * 0.1) / 20, rel=0.02)


def test_the_luck_of_a_whole_run_stays_in_the_interval():
    random = np.random.default_rng(3)
    times = 0.1 * random.lognormal(0, 0.3, (5, 20))
    luck = np.array([0.8, 0.9, 1.0, 1.1, 1.3])
    base = [run_of(row) for row in times]
    lucky = [run_of(row) for row in times * luck[:, None]]
    speed = compare(base, lucky, Rules(), looks=1).findings[0]
    expected = stats.ttest_1samp(np.log(luck), 0).confidence_interval(0.95)
    assert np.log([speed.low, speed.high]) == pytest.approx(tuple(expected))


def test_a_loss_that_only_varies_between_runs_rarely_raises_an_alarm():
    random = np.random.default_rng(0)
    statuses = []
    for _ in range(300):
        sides = [[run_of([0.1] * 20, random.normal(2, 0.2, 20)) for _ in range(5)] for _ in range(2)]
        statuses.append(compare(*sides, Rules()).findings[-1].status)
    assert statuses.count("regression") <= 0.02 * 300


@pytest.mark.parametrize(("budget", "pairs"), [({"max_runs": 6}, 6), ({"max_seconds": 95}, 4), ({"max_seconds": 1}, 3)])
def test_pairs_are_sampled_until_the_budget_is_spent(monkeypatch, budget, pairs):
    numbers = []
    monkeypatch.setattr("paddle_trainers.bench.gate.ab.time.monotonic", lambda: 20.0 * len(numbers))

    def run_pair(number):
        numbers.append(number)
        return {"base": run_of([0.1] * 8), "candidate": run_of([0.07 + 0.07 * (number % 2)] * 8)}

    comparison, _ = sample_pairs(run_pair, Rules(), **budget)
    assert numbers == list(range(1, pairs + 1))
    assert comparison.verdict == "unclear"
    assert "Sampling stopped at --max-" in comparison.notes[0]


@pytest.mark.parametrize(("ratios", "verdict"), [((1.6, 2.0, 9.0), "regression"), ((1.2, 2.0, 9.0), "unclear")])
def test_a_plain_slowdown_is_called_at_the_first_look(ratios, verdict):
    candidate = [run_of([0.1 * ratio] * 8) for ratio in ratios]
    assert compare([run_of([0.1] * 8)] * 3, candidate, Rules(), looks=8).verdict == verdict
