"""How often `bench history` is right, on simulated histories.

    python benchmarks/drift_simulated.py [--histories 200]

A history is judged after every result, as CI would. One alarm at any time counts, so the rate of a history without
drift is that of its whole life.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, timezone

import numpy as np

from paddle_trainers.bench.history.entries import Figure, Result, Side
from paddle_trainers.bench.history.series import judge_history

TOLERANCES = {"step time": 0.05}
PAIRS = 3
START = datetime(2026, 1, 1, tzinfo=timezone.utc)


def commit_name(number: int) -> str:
    return f"{number:09d}"


def comparisons(ratios: Sequence[float], pair_noise: float, generator: np.random.Generator) -> list[Result]:
    """Each commit against the one before it, with the true `ratios`."""
    results = []
    for number, ratio in enumerate(ratios, 1):
        pairs = generator.normal(math.log(ratio), pair_noise, PAIRS)
        measured = Figure(value=math.exp(pairs.mean()), standard_error=pairs.std(ddof=1) / math.sqrt(PAIRS))
        base = Side(commit=commit_name(number - 1), runs=PAIRS, figures={})
        results.append(_result(number, {}).model_copy(update={"base": base, "ratios": {"step time": measured}}))
    return results


def lone_runs(ratios: Sequence[float], noise: float, generator: np.random.Generator) -> list[Result]:
    """A figure for each commit, with no base. One in fifty meets a busy machine, and takes 1.5 times as long."""
    times = 100 * np.cumprod(ratios) * np.exp(generator.normal(0, noise, len(ratios)))
    times[generator.permutation(len(ratios))[: len(ratios) // 50]] *= 1.5
    return [_result(number, {"step_ms": Figure(value=time)}) for number, time in enumerate(times, 1)]


def _result(number: int, figures: dict[str, Figure]) -> Result:
    candidate = Side(commit=commit_name(number), runs=PAIRS, figures=figures)
    return Result(id=str(number), time=START + timedelta(hours=number), job="job", workload="", candidate=candidate)


def creep(commits: int, *, every: int = 1, step: float = 1.04, count: int = 5) -> list[float]:
    """True ratios, whose last is the last of `count` slowdowns."""
    ratios = [1.0] * commits
    for index in range(count):
        ratios[commits - 1 - index * every] = step
    return ratios


def drifted(results: Sequence[Result]) -> bool:
    return judge_history(results, TOLERANCES)[0].drifted


Measure = Callable[[Sequence[float], float, np.random.Generator], list[Result]]
CASES: dict[str, tuple[Measure, list[float], float]] = {
    "100 unchanged commits, 1% between pairs": (comparisons, [1.0] * 100, 0.01),
    "100 unchanged commits, 5% between pairs": (comparisons, [1.0] * 100, 0.05),
    "five changes of 4% and nothing else, 1% between pairs": (comparisons, creep(5), 0.01),
    "five changes of 4% and nothing else, 3% between pairs": (comparisons, creep(5), 0.03),
    "five changes of 4% among 100 commits, 1% between pairs": (comparisons, creep(100, every=20), 0.01),
    "five changes of 4% among 100 commits, 2% between pairs": (comparisons, creep(100, every=20), 0.02),
    "thirty changes of 1%, 2% between pairs": (comparisons, creep(60, step=1.01, count=30), 0.02),
    "no base: 100 unchanged commits, 5% between results": (lone_runs, [1.0] * 100, 0.05),
    "no base: five changes of 4% among 50 commits, 3% between results": (lone_runs, creep(50, every=5), 0.03),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--histories", type=int, default=200)
    args = parser.parse_args()
    print("| History | Alarm at its end | Alarm at any time |\n|---|---:|---:|")
    for name, (measure, ratios, noise) in CASES.items():
        generator = np.random.default_rng(0)
        at_end = 0
        ever = 0
        for _ in range(args.histories):
            results = measure(ratios, noise, generator)
            at_end += drifted(results)
            ever += any(drifted(results[:count]) for count in range(len(results), 0, -1))
        print(f"| {name} | {at_end / args.histories:.1%} | {ever / args.histories:.1%} |", flush=True)


if __name__ == "__main__":
    main()
