"""Judges a cost that each run has one value of, such as its step time or its peak memory."""

import math
from dataclasses import replace

import numpy as np

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.gate.intervals import MIN_RUNS, Estimate, advise_runs, estimate_difference, runs_needed
from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, UNCLEAR, Finding, Verdict

ASSUMED_SPREAD = 0.03  # between runs; used only to say how many runs to make when each side has one
PLAIN_FACTOR = 1.4  # when every pair is this far beyond the limit, an interval that few pairs leave wide is no doubt
_MAX_LOG_RATIO = 50.0


def judge_ratio(
    name: str,
    base: np.ndarray,
    candidate: np.ndarray,
    *,
    unit: str,
    tolerance: float,
    paired: bool,
    error_rate: float,
) -> Finding:
    """A pass needs the whole interval within the tolerance, and a regression the whole interval beyond it."""
    log_ratio = estimate_difference(np.log(base), np.log(candidate), paired=paired)
    log_low, log_high = log_ratio.bounds(error_rate)
    log_limit = math.log1p(tolerance)
    status = _status(log_low, log_high, log_limit)
    least_ratio = float((candidate / base).min()) if paired and len(base) >= MIN_RUNS else 0.0
    is_plain = status == UNCLEAR and least_ratio > PLAIN_FACTOR * (1 + tolerance)

    low = None
    high = None
    interval = "one run a side gives no interval"
    if log_ratio.standard_error is not None:
        low = math.exp(log_low)
        high = math.exp(min(log_high, _MAX_LOG_RATIO))
        interval = f"{low:.3f} to {high:.3f}"

    ratio = math.exp(log_ratio.value)
    base_mean = math.exp(np.log(base).mean())
    change = f"{format_number(base_mean)} -> {format_number(base_mean * ratio)} {unit}"
    limit = f"limit {1 + tolerance:.3f}" if tolerance < math.inf else "no limit"
    text = f"{change}, ratio {ratio:.3f} ({interval}), {limit}."

    needed = None
    if is_plain:
        status = REGRESSION
        text = f"{text} In every pair the ratio is at least {least_ratio:.2f}."
    elif status == UNCLEAR:
        needed, advice = _runs_to_settle(log_ratio, log_limit, error_rate)
        text = f"{text} {advice}"
    finite_tolerance = tolerance if tolerance < math.inf else None
    return Finding(name, status, text, ratio, low, high, finite_tolerance, needed, log_ratio.standard_error)


def _status(low: float, high: float, limit: float) -> Verdict:
    if low > limit:
        return REGRESSION
    if high <= limit:
        return PASS
    return UNCLEAR


def _runs_to_settle(log_ratio: Estimate, log_limit: float, error_rate: float) -> tuple[int, str]:
    """How many runs a side it would take, and a sentence that says so."""
    needed = runs_needed(log_ratio, log_limit, error_rate, ASSUMED_SPREAD)
    # While "no change" is still in the interval, a ratio that happens to lie near the limit says little.
    if_unchanged = runs_needed(replace(log_ratio, value=0), log_limit, error_rate, ASSUMED_SPREAD)
    log_low, _ = log_ratio.bounds(error_rate)
    if log_low <= 0 and if_unchanged < needed:
        return if_unchanged, f"It would take about {if_unchanged} runs a side to tell if nothing changed, else more."
    return needed, advise_runs(needed)
