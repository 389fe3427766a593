"""Times each optimizer step, prints the step line, and writes benchmark.json."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainerCallback

from paddle_trainers.bench.records.record import write_benchmark
from paddle_trainers.callbacks.counted_work import CountedWorkCallback
from paddle_trainers.callbacks.profiler import StepProfiler
from paddle_trainers.callbacks.step_line import speed, step_line
from paddle_trainers.console import is_first_rank, say
from paddle_trainers.data.batching.batches import as_array, real_positions
from paddle_trainers.kernels.rate import matmul_rate
from paddle_trainers.parallel.process import peak_resident_mb
from paddle_trainers.parallel.ranks import gather
from paddle_trainers.timing import StepClock, StepSample
from paddle_trainers.totals import Totals, perplexity


def _device() -> str:
    return paddle.get_device().partition(":")[0]


def _wait_for_device() -> None:
    if _device() != "cpu":
        paddle.device.synchronize()


def _peak_memory_mb() -> float:
    return paddle.device.cuda.max_memory_allocated() / 2**20 if _device() == "gpu" else peak_resident_mb()


def _merge(per_rank: tuple[StepSample, ...]) -> StepSample:
    """Ranks wait for each other, so the slowest is the one that spent longest on anything but communication."""
    slowest = max(range(len(per_rank)), key=lambda rank: per_rank[rank].seconds - per_rank[rank].communication)
    return replace(per_rank[slowest], slowest_rank=slowest, peak_memory_mb=max(x.peak_memory_mb for x in per_rank))


class BenchmarkCallback(TrainerCallback):
    """Our trainers add one by themselves. On PaddleNLP's own Trainer it prints the lines, and writes no file.

    A step's time runs from the start of its reading to the end of its update. `benchmark=False` prints nothing.
    """

    def __init__(self, benchmark: bool = True, profiler_options: str | None = None) -> None:
        self.benchmark, self.clock = benchmark, StepClock(_wait_for_device)
        self.profiler = StepProfiler(profiler_options) if profiler_options else None
        self.steps: list[StepSample] = []
        self.record: dict[str, Any] | None = None  # the content of benchmark.json, after training
        self._trainer: Any = None
        self._counter: CountedWorkCallback | None = None
        self._unmerged: list[StepSample] = []
        self._logged, self._epoch_seconds, self._seen = 0, 0.0, Totals()

    def attach(self, trainer: Any) -> None:
        """One of our trainers gives exact counts, and marks the phases within a micro-batch."""
        self._trainer = trainer
        if trainer.settings.count_work:
            self._counter = CountedWorkCallback()
            trainer.add_callback(self._counter)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.steps, self._unmerged, self._logged = [], [], 0

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch_seconds = 0.0
        self._restart()

    def _restart(self, *arguments: Any, **kwargs: Any) -> None:
        self._seen = Totals()
        self.clock.restart()

    on_evaluate = on_save = _restart

    def on_load_data_end(self, args: Any, state: Any, control: Any, inputs: Any = None, **kwargs: Any) -> None:
        if self._trainer is None and inputs:
            rows = len(as_array(next(iter(inputs.values()))))
            tokens = int(real_positions(inputs).sum()) if inputs.get("attention_mask") is not None else None
            tokens = as_array(inputs.get("input_ids", [])).size if tokens is None else tokens
            self._seen += Totals(rows=rows * args.dataset_world_size, real_tokens=tokens * args.dataset_world_size)
            self.clock.switch("forward")

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.profiler:
            self.profiler.before_step(state.global_step + 1)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.clock.switch("reader")

    def on_optimizer_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.clock.switch("optimizer")

    def on_optimizer_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        phases, trainer = self.clock.read(), self._trainer
        totals, seconds = trainer.step_totals if trainer else self._seen, sum(phases.values())
        self._epoch_seconds += seconds
        sample = StepSample(
            step=state.global_step + 1,
            loss=totals.loss if totals.supervised else float("nan"),
            ppl=totals.ppl if totals.supervised and trainer.has_perplexity else float("nan"),
            learning_rate=trainer.step_rate if trainer else float("nan"),
            grad_norm=trainer.step_norm if trainer else None,
            seconds=seconds,
            **phases,
            rows=round(totals.rows),
            real_tokens=round(totals.real_tokens),
            supervised_tokens=round(totals.supervised),
            padded_tokens=round(totals.padded_tokens),
            model_flops=round(totals.flops) or None,
            peak_memory_mb=_peak_memory_mb(),
            slowest_rank=0,
        )
        self._unmerged.append(sample)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.profiler and self.profiler.after_step(state.global_step, Path(args.output_dir)):
            control.should_training_stop = True
        self._restart()

    def _collect(self) -> None:
        self.steps += map(_merge, zip(*gather(self._unmerged), strict=True))
        self._unmerged = []

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        """Adds the speed to `logs`, where the callbacks after this one find it."""
        if "loss" in logs and self._unmerged:
            self._collect()
            window, self._logged = self.steps[self._logged :], len(self.steps)
            if self._trainer is None:
                logs["ppl"] = perplexity(logs["loss"])
            logs.update(speed(window, args.world_size), peak_memory_mb=window[-1].peak_memory_mb)
            if _device() == "gpu":
                logs["max_mem_reserved_mb"] = paddle.device.cuda.max_memory_reserved() / 2**20
            self._say(step_line(state.global_step, state.max_steps, logs))
        self._restart()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._say(f"train epoch: {-int(-state.epoch // 1)}, epoch_cost: {self._epoch_seconds:.5f} s")

    def _say(self, line: str) -> None:
        if self.benchmark:
            say(line)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.profiler:
            self.profiler.finish(Path(args.output_dir))
        self._collect()
        if self._trainer is None or not self.steps:
            return
        trainer, rate = self._trainer, matmul_rate(self._trainer.amp_dtype if args.fp16 or args.bf16 else "float32")
        split = {name: getattr(args, name) for name in ("per_device_train_batch_size", "gradient_accumulation_steps")}
        workload = {**trainer.identity(), **split, "dtype": "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"}
        paths = [Path(args.output_dir) / "benchmark.json", os.environ.get("PADDLE_TRAINERS_BENCHMARK_FILE")]
        for path in filter(None, paths) if is_first_rank() else ():
            self.record = write_benchmark(
                Path(path),
                steps=self.steps,
                config=trainer.config(),
                workload=workload,
                ranks=args.world_size,
                threads=trainer.threads,
                device=paddle.device.cuda.get_device_name() if _device() == "gpu" else _device(),
                warmup_steps=trainer.settings.benchmark_warmup_steps,
                matmul_flops_per_second=rate,
                counted_work=self._counter.counts if self._counter else None,
            )
        if trainer.settings.benchmark:
            timed = self.steps[trainer.settings.benchmark_warmup_steps :] or self.steps
            say(f"Effective_Tokens_per_second: {speed(timed, args.world_size)['tokens_per_second']:.2f}")
            say("Benchmark done.")
