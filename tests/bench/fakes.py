"""Made-up runs with known times, as records and as logs."""

from pathlib import Path

import numpy as np

from paddle_trainers.bench.records.reader import read_record
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.bench.records.writer import write_benchmark
from paddle_trainers.timing import StepSample

PHASE_SECONDS = {"reader": 0.01, "forward": 0.03, "backward": 0.05, "optimizer": 0.01, "communication": 0.0}


def sample(step: int, *, speed: float = 1.0, **changes) -> StepSample:
    """A step of 0.1 seconds, 8 rows and 400 tokens, unless changed."""
    phases = {name: changes.pop(name, seconds) * speed for name, seconds in PHASE_SECONDS.items()}
    values = {
        "loss": 1 + 4 / step,
        "ppl": float(np.exp(1 + 4 / step)),
        "learning_rate": 1e-3,
        "grad_norm": 1.0,
        "rows": 8,
        "real_tokens": 400,
        "supervised_tokens": 100,
        "padded_tokens": 100,
        "model_flops": 10**9,
        "peak_memory_mb": 1000.0,
        "slowest_rank": 0,
    }
    return StepSample(step=step, seconds=sum(phases.values()), **phases, **{**values, **changes})


def write_record(folder: Path, steps, **changes) -> dict:
    arguments = {
        "config": {"model_name_or_path": "org/tiny", "per_device_train_batch_size": 8, "fast_path": True},
        "workload": {"dtype": "float32", "model": {"hidden_size": 16}},
        "ranks": 1,
        "threads": 2,
        "device": "cpu",
        "warmup_steps": 2,
        "matmul_flops_per_second": 4e10,
    }
    return write_benchmark(folder / "benchmark.json", steps=steps, **{**arguments, **changes})


def write_runs(folder: Path, speeds=(0.995, 1.0, 1.005, 1.0), *, record=None, **changes) -> list[MeasuredRun]:
    """A record of 12 steps for each speed, in run-01, run-02, ..."""
    places = [folder / f"run-{number:02d}" for number in range(1, len(speeds) + 1)]
    for place, speed in zip(places, speeds, strict=True):
        write_record(place, [sample(step, speed=speed, **changes) for step in range(1, 13)], **(record or {}))
    return [read_record(place / "benchmark.json") for place in places]


def step_line(step: int, seconds: float = 0.1, *, reader: float = 0.001, loss: float = 2.0, rows: int = 8) -> str:
    return (
        f"global step {step} / 500, loss: {loss:f}, avg_reader_cost: {reader:.5f} sec, "
        f"avg_batch_cost: {seconds:.5f} sec, avg_samples: {rows:.5f}, ips: {rows / seconds:.5f} sample/sec"
    )


def log_text(seconds: float = 0.1, steps: int = 12, **changes) -> str:
    return "".join(step_line(step, seconds, **changes) + "\n" for step in range(1, steps + 1))


def run_of(seconds, loss=None) -> MeasuredRun:
    """A run in memory with these step times and no warm-up."""
    count = len(seconds)
    columns = {"step": np.arange(1.0, count + 1), "seconds": np.array(seconds, dtype=float), "reader": np.zeros(count)}
    columns |= {"rows": np.full(count, 8.0), "loss": np.ones(count) if loss is None else np.array(loss)}
    return MeasuredRun(Path("memory"), columns, 0, None)
