"""Samples a base and a candidate in pairs until the verdict is clear or the budget is spent."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from paddle_trainers.bench.gate.comparable import check_comparable
from paddle_trainers.bench.gate.compare import Rules, compare
from paddle_trainers.bench.gate.intervals import MIN_RUNS
from paddle_trainers.bench.gate.stalls import plain_ratio
from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, Comparison
from paddle_trainers.bench.records.runs import MeasuredRun

SIDES = ("base", "candidate")
MAX_RUNS = 40


def sample_pairs(
    run_pair: Callable[[int], Mapping[str, MeasuredRun]],
    rules: Rules,
    *,
    max_runs: int = MAX_RUNS,
    max_seconds: float | None = None,
) -> tuple[Comparison, dict[str, list[MeasuredRun]]]:
    """`run_pair(number)` makes one run of each side.

    The clock ends sampling before a pair that would not fit; that last look uses the next planned look's part of
    the error rate. The first three pairs always run.
    """
    looks = plan_looks(max_runs)
    runs: dict[str, list[MeasuredRun]] = {side: [] for side in SIDES}
    started = time.monotonic()
    pairs = 0
    while True:
        pairs += 1
        for side, run in run_pair(pairs).items():
            runs[side].append(run)
        if pairs == 1:
            check_comparable(runs["base"], runs["candidate"], rules.allowed)

        seconds_after_next_pair = (time.monotonic() - started) * (pairs + 1) / pairs
        out_of_time = max_seconds is not None and pairs >= MIN_RUNS and seconds_after_next_pair > max_seconds
        if pairs not in looks and not out_of_time:
            continue

        comparison = compare(runs["base"], runs["candidate"], rules, looks=len(looks))
        if comparison.verdict == REGRESSION:
            return comparison, runs
        # A few pairs cannot tell the candidate's own stalls from the machine's, so a pass that needs them gone waits.
        if comparison.verdict == PASS and plain_ratio(runs["base"], runs["candidate"]) <= 1 + rules.tolerance:
            return comparison, runs
        if out_of_time or pairs == looks[-1]:
            budget = f"--max-seconds {max_seconds:g}" if out_of_time else f"--max-runs {max_runs}"
            return replace(comparison, notes=[f"Sampling stopped at {budget}.", *comparison.notes]), runs


def plan_looks(max_runs: int) -> list[int]:
    """The numbers of pairs at which the comparison is judged: 3, 5, 7, 10, 14, 20, 28, ..., `max_runs`.

    Each look gets an equal part of the error rate, so by the union bound all of them together keep to it.
    """
    looks = [MIN_RUNS]
    while looks[-1] < max_runs:
        looks.append(min(math.ceil(looks[-1] * 1.4), max_runs))
    return looks
