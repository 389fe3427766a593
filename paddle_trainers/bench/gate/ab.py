"""Samples a base and a candidate in turns until the verdict is clear or the budget is spent."""

import time
from collections.abc import Callable
from dataclasses import replace

from paddle_trainers.bench.gate.comparable import check_comparable
from paddle_trainers.bench.gate.compare import Rules, compare
from paddle_trainers.bench.gate.intervals import MIN_RUNS, plan_looks
from paddle_trainers.bench.gate.verdict import UNCLEAR, Comparison
from paddle_trainers.bench.records.runs import Run

SIDES = ("base", "candidate")
MAX_RUNS = 40


def alternate(
    run_side: Callable[[str, int], Run], rules: Rules, *, max_runs: int = MAX_RUNS, max_seconds: float | None = None
) -> tuple[Comparison, dict[str, list[Run]]]:
    """`run_side(side, number)` makes one run. The order is AB BA AB ..., so that neither side always goes first.

    The clock ends sampling before a pair that would not fit; that last look uses the next planned look's share of
    the error rate. The first three pairs always run.
    """
    looks = plan_looks(max_runs)
    runs: dict[str, list[Run]] = {side: [] for side in SIDES}
    started = time.monotonic()
    number = 0
    while True:
        number += 1
        for side in SIDES if number % 2 else SIDES[::-1]:
            runs[side].append(run_side(side, number))
        if number == 1:
            check_comparable(runs["base"], runs["candidate"], rules.allowed)
        after_next_pair = (time.monotonic() - started) * (number + 1) / number
        out_of_time = max_seconds is not None and number >= MIN_RUNS and after_next_pair > max_seconds
        if number in looks or out_of_time:
            comparison = compare(runs["base"], runs["candidate"], rules, looks=len(looks))
            if comparison.verdict != UNCLEAR:
                return comparison, runs
            if out_of_time or number == looks[-1]:
                budget = f"--max-seconds {max_seconds:g}" if out_of_time else f"--max-runs {max_runs}"
                return replace(comparison, notes=[f"Sampling stopped at {budget}.", *comparison.notes]), runs
