"""How often the gate is right, on simulated jobs whose true slowdown is known.

    python benchmarks/gate_simulated.py [--trials 1000]

A run's speed varies by 3%, each step by a further 8%, and one step in a hundred stalls for 2 to 10 times as long.
In bursts, another process makes the steps of both sides take 1.5 to 2.5 times as long, for half of the time.
The runs go through the same sampling and judging as `bench ab`, with its defaults. Exits with 1 if a goal is missed.
"""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paddle_trainers.bench.gate.ab import SIDES, sample_pairs
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.records.runs import MeasuredRun

WARMUP_STEPS = 2
TURNS_IN_A_BURST = 15  # on average, and as many between two bursts


@dataclass(frozen=True)
class Scenario:
    name: str
    slowdown: float = 0.0
    steps: int = 20
    run_noise: float = 0.03
    step_noise: float = 0.08
    stall_rate: float = 0.01
    candidate_stall_rate: float = 0.0  # stalls of the candidate's own, on top of the machine's
    candidate_jitter_rate: float = 0.0  # steps, other ones in each run, that take the candidate 1.4 times as long
    bursts: bool = False
    drift: float = 0.0  # how much slower the machine gets with every run
    at_least: tuple[str, float] | None = None
    most_alarms: float | None = None


SCENARIOS = [
    Scenario("unchanged", at_least=("pass", 0.90), most_alarms=0.02),
    Scenario("10% slower", 0.10, at_least=("regression", 0.95)),
    Scenario("5% slower: exactly the tolerance", 0.05, most_alarms=0.035),
    Scenario("25% slower", 0.25),
    Scenario("unchanged, 10 steps a run", steps=10, at_least=("pass", 0.90), most_alarms=0.02),
    Scenario("10% slower, 10 steps a run", 0.10, steps=10, at_least=("regression", 0.95)),
    Scenario("unchanged, 5% of steps stall", stall_rate=0.05, most_alarms=0.02),
    Scenario("10% slower, 5% of steps stall", 0.10, stall_rate=0.05),
    Scenario("the candidate alone stalls in 10% of steps", candidate_stall_rate=0.10),
    Scenario("the candidate alone is 40% slower in 30% of steps", candidate_jitter_rate=0.30),
    Scenario("unchanged, in bursts", bursts=True, at_least=("pass", 0.90), most_alarms=0.02),
    Scenario("10% slower, in bursts", 0.10, bursts=True, at_least=("regression", 0.90)),
    Scenario("5% slower, in bursts", 0.05, bursts=True, most_alarms=0.035),
    Scenario("unchanged, machine slows 1% a run", drift=0.01, most_alarms=0.02),
    Scenario("unchanged, 15% between runs", run_noise=0.15, most_alarms=0.02),
    Scenario(
        "the candidate alone stalls in 5% of steps, on a quiet machine",
        run_noise=0.005,
        step_noise=0.02,
        stall_rate=0.002,
        candidate_stall_rate=0.05,
        at_least=("regression", 0.85),
    ),
]


def simulated_bursts(rng: np.random.Generator, steps: int) -> np.ndarray:
    """[side, step]: how many times as long each step takes, when two sides take their steps in turns."""
    turns = 2 * steps
    switches = rng.integers(2) + np.cumsum(rng.random(turns) < 1 / TURNS_IN_A_BURST)
    factors = np.where(switches % 2, rng.uniform(1.5, 2.5, turns), 1)
    return factors.reshape(steps, 2).T


def simulated_run(
    rng: np.random.Generator, scenario: Scenario, side: str, machine_factor: float | np.ndarray
) -> MeasuredRun:
    changed = side == "candidate"
    factor = machine_factor * (1 + changed * scenario.slowdown)
    stall_rate = scenario.stall_rate + changed * scenario.candidate_stall_rate
    count = scenario.steps + WARMUP_STEPS
    seconds = factor * rng.lognormal(0, scenario.run_noise) * rng.lognormal(0, scenario.step_noise, count)
    seconds *= np.where(rng.random(count) < stall_rate, rng.uniform(2, 10, count), 1)
    seconds *= np.where(rng.random(count) < changed * scenario.candidate_jitter_rate, 1.4, 1)
    seconds[:WARMUP_STEPS] *= 3
    steps = np.arange(1.0, count + 1)
    columns = {
        "step": steps,
        "seconds": seconds,
        "reader": seconds / 50,
        "rows": np.full(count, 8.0),
        "loss": 5 / steps,
    }
    return MeasuredRun(Path("simulated"), columns, WARMUP_STEPS, 1000 * rng.lognormal(0, 0.003))


def trial(rng: np.random.Generator, scenario: Scenario) -> tuple[str, int]:
    """The verdict, and the runs a side that it took."""
    machine_factor = 1.0

    def run_pair(number: int) -> dict[str, MeasuredRun]:
        nonlocal machine_factor
        pair = {}
        loads = simulated_bursts(rng, scenario.steps + WARMUP_STEPS) if scenario.bursts else (1, 1)
        for side, load in zip(SIDES if number % 2 else reversed(SIDES), loads, strict=True):
            machine_factor *= 1 + scenario.drift
            pair[side] = simulated_run(rng, scenario, side, machine_factor * load)
        return pair

    comparison, runs = sample_pairs(run_pair, Rules())
    return comparison.verdict, len(runs["base"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print("| Job | Pass | Regression | Too noisy | Median runs a side |\n|---|---:|---:|---:|---:|")
    missed = []
    for seed, scenario in enumerate(SCENARIOS):
        rng = np.random.default_rng(seed)
        verdicts, runs = zip(*(trial(rng, scenario) for _ in range(trials)), strict=True)
        counts = Counter(verdicts)
        shares = " | ".join(f"{counts[verdict] / trials:.1%}" for verdict in ("pass", "regression", "unclear"))
        print(f"| {scenario.name} | {shares} | {np.median(runs):.0f} |", flush=True)
        too_few = scenario.at_least and counts[scenario.at_least[0]] < scenario.at_least[1] * trials
        if too_few or counts["regression"] > (scenario.most_alarms or 1) * trials:
            missed.append(scenario.name)
    if missed:
        print(f"Goals missed: {'; '.join(missed)}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
