"""Times each optimizer step, prints the step line, and writes benchmark.json."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from paddle_trainers.bench.records.schema import (
    COUNT_VARIABLE,
    LOCKSTEP_VARIABLE,
    RECORD_NAME,
    RECORD_VARIABLE,
    BenchmarkRecord,
)
from paddle_trainers.bench.records.writer import write_benchmark
from paddle_trainers.callbacks.counted_work import CountedWorkCallback
from paddle_trainers.callbacks.profiler import StepProfiler
from paddle_trainers.callbacks.protocols import BenchmarkedTrainer
from paddle_trainers.callbacks.step_line import speed_of, step_line
from paddle_trainers.console import is_first_rank, say
from paddle_trainers.data.batching.batches import as_array, real_positions
from paddle_trainers.kernels.rate import matmul_rate
from paddle_trainers.parallel.process import local_ranks, peak_resident_mb
from paddle_trainers.parallel.ranks import gather
from paddle_trainers.timing import HostMoment, Moment, StepClock, StepSample
from paddle_trainers.totals import Totals, perplexity

_BYTES_PER_MB = 2**20
_HANDOVER_SECONDS = 0.01


class BenchmarkCallback(TrainerCallback):
    """Our trainers add one by themselves. On PaddleNLP's own Trainer it prints the lines, and writes no file.

    A step's time runs from the start of its reading to the end of its update. The clock restarts after each step,
    log, evaluation and save, so none of those is counted. `benchmark=False` prints nothing.
    """

    def __init__(self, benchmark: bool = True, profiler_options: str | None = None) -> None:
        self.benchmark = benchmark
        self.profiler = StepProfiler(profiler_options) if profiler_options else None
        self.clock = StepClock(_now)
        self.steps: list[StepSample] = []  # merged over the ranks
        self.record: BenchmarkRecord | None = None  # the content of benchmark.json, after training
        self._trainer: BenchmarkedTrainer | None = None
        self._work_counter: CountedWorkCallback | None = None
        self._unmerged_steps: list[StepSample] = []  # this rank's, since the last log
        self._input_totals = Totals()  # this step's, where no trainer is attached to count them
        self._epoch_seconds = 0.0

    def attach(self, trainer: BenchmarkedTrainer) -> None:
        """One of our trainers gives exact counts, and marks the phases within a micro-batch on `clock`."""
        self._trainer = trainer
        if trainer.settings.count_work or os.environ.get(COUNT_VARIABLE):
            self._work_counter = CountedWorkCallback()
            trainer.add_callback(self._work_counter)

    # The events, in the order in which a run meets them.

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.steps = []
        self._unmerged_steps = []

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._epoch_seconds = 0.0
        self._restart_step()

    def on_load_data_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        inputs: dict[str, Any] | None = None,
        **kwargs: object,
    ) -> None:
        if self._trainer is None and inputs:
            self._input_totals += _count_inputs(inputs, args.dataset_world_size)
            self.clock.switch("forward")

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.profiler:
            self.profiler.before_step(state.global_step + 1)

    def on_substep_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.clock.switch("reader")

    def on_optimizer_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.clock.switch("optimizer")

    def on_optimizer_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        sample = self._measure_step(state.global_step + 1)
        self._unmerged_steps.append(sample)
        self._epoch_seconds += sample.seconds

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.profiler:
            should_stop = self.profiler.after_step(state.global_step, Path(args.output_dir))
            if should_stop:
                control.should_training_stop = True
        self._restart_step()

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float] | None = None,
        **kwargs: object,
    ) -> None:
        """Adds the speed to `logs`, where the callbacks after this one find it."""
        if logs and "loss" in logs and self._unmerged_steps:
            new_steps = self._merge_new_steps()
            if self._trainer is None:
                logs["ppl"] = perplexity(logs["loss"])
            logs.update(speed_of(new_steps, args.world_size))
            logs["peak_memory_mb"] = new_steps[-1].peak_memory_mb
            if _device_type() == "gpu":
                logs["max_mem_reserved_mb"] = paddle.device.cuda.max_memory_reserved() / _BYTES_PER_MB
            if self.benchmark:
                say(step_line(state.global_step, state.max_steps, logs))
                _hand_over()
        self._restart_step()

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._restart_step()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self._restart_step()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.benchmark:
            say(f"train epoch: {math.ceil(state.epoch)}, epoch_cost: {self._epoch_seconds:.5f} s")

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.profiler:
            self.profiler.finish(Path(args.output_dir))
        self._merge_new_steps()
        if self._trainer is None or not self.steps:
            return
        self._write_record(self._trainer, args)

        settings = self._trainer.settings
        if settings.benchmark:
            timed_steps = self.steps[settings.benchmark_warmup_steps :] or self.steps
            speed = speed_of(timed_steps, args.world_size)
            say(f"Effective_Tokens_per_second: {speed['tokens_per_second']:.2f}")
            say("Benchmark done.")

    def _restart_step(self) -> None:
        self._input_totals = Totals()
        self.clock.restart()

    def _measure_step(self, step: int) -> StepSample:
        """What only an attached trainer knows, such as the loss, is NaN or None without one."""
        phases = self.clock.read()
        trainer = self._trainer
        totals = trainer.step_totals if trainer else self._input_totals
        has_loss = totals.supervised > 0
        has_perplexity = has_loss and trainer is not None and trainer.has_perplexity
        return StepSample(
            step=step,
            loss=totals.loss if has_loss else math.nan,
            ppl=totals.ppl if has_perplexity else math.nan,
            learning_rate=trainer.step_rate if trainer else math.nan,
            grad_norm=trainer.step_norm if trainer else None,
            seconds=sum(phases.values()),
            reader=phases["reader"],
            forward=phases["forward"],
            backward=phases["backward"],
            optimizer=phases["optimizer"],
            communication=phases["communication"],
            rows=round(totals.rows),
            real_tokens=round(totals.real_tokens),
            supervised_tokens=round(totals.supervised),
            padded_tokens=round(totals.padded_tokens),
            model_flops=round(totals.flops) or None,
            peak_memory_mb=_peak_memory_mb(),
            slowest_rank=0,
        )

    def _merge_new_steps(self) -> list[StepSample]:
        """Adds the steps since the last call to `steps`, and returns them. Every rank must call it."""
        steps_by_rank = gather(self._unmerged_steps)
        new_steps = [_merge_ranks(samples) for samples in zip(*steps_by_rank, strict=True)]
        self.steps.extend(new_steps)
        self._unmerged_steps = []
        return new_steps

    def _write_record(self, trainer: BenchmarkedTrainer, args: TrainingArguments) -> None:
        # Every rank measures, so that the machine is as busy as it was in training.
        peak_flop_rate = matmul_rate(trainer.amp_dtype if args.fp16 or args.bf16 else "float32")
        workload = {
            **trainer.identity(),
            "per_device_train_batch_size": args.per_device_train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "dtype": _precision(args),
        }
        if not is_first_rank():
            return
        for path in _record_paths(trainer.outputs_folder):
            self.record = write_benchmark(
                path,
                steps=self.steps,
                config=trainer.config(),
                workload=workload,
                ranks=args.world_size,
                nodes=max(args.world_size // local_ranks(), 1),
                threads=trainer.threads,
                device=_device_name(),
                warmup_steps=trainer.settings.benchmark_warmup_steps,
                matmul_flops_per_second=peak_flop_rate,
                counted_work=self._work_counter.counts if self._work_counter else None,
            )


def _hand_over() -> None:
    """In lockstep, the gate pauses a job that has printed a step line. This gives it the time to do so between steps.

    It spins, since the gate pauses no job that sleeps. The time runs out during the pause.
    """
    if os.environ.get(LOCKSTEP_VARIABLE):
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while time.monotonic() < deadline:
            os.sched_yield()


def _count_inputs(inputs: dict[str, Any], num_replicas: int) -> Totals:
    """The rows and tokens of a micro-batch, taking every data-parallel rank's to be like this one's."""
    first_column = next(iter(inputs.values()))
    rows = len(as_array(first_column))
    if inputs.get("attention_mask") is not None:
        tokens = int(real_positions(inputs).sum())
    else:
        tokens = as_array(inputs.get("input_ids", [])).size
    return Totals(rows=rows * num_replicas, real_tokens=tokens * num_replicas)


def _merge_ranks(samples: Sequence[StepSample]) -> StepSample:
    """Ranks wait for each other, so the slowest is the one that spent longest on anything but communication."""
    busy_seconds = [sample.seconds - sample.communication for sample in samples]
    slowest_rank = busy_seconds.index(max(busy_seconds))
    peak_memory_mb = max(sample.peak_memory_mb for sample in samples)
    return replace(samples[slowest_rank], slowest_rank=slowest_rank, peak_memory_mb=peak_memory_mb)


def _record_paths(output_dir: Path) -> list[Path]:
    paths = [output_dir / RECORD_NAME]
    requested = os.environ.get(RECORD_VARIABLE)
    if requested:
        paths.append(Path(requested))
    return paths


def _precision(args: TrainingArguments) -> str:
    if args.bf16:
        return "bf16"
    if args.fp16:
        return "fp16"
    return "fp32"


def _device_type() -> str:
    return paddle.get_device().partition(":")[0]


def _device_name() -> str:
    return paddle.device.cuda.get_device_name() if _device_type() == "gpu" else _device_type()


class _GpuMoment:
    """An event in the GPU's queue of work. The host goes on, and waits only when it asks for the time."""

    def __init__(self) -> None:
        self.event = paddle.device.Event(enable_timing=True)
        self.event.record()

    def seconds_until(self, later: Moment) -> float:
        assert isinstance(later, _GpuMoment)
        later.event.synchronize()
        return self.event.elapsed_time(later.event) / 1000


def _now() -> Moment:
    if _device_type() == "gpu":
        return _GpuMoment()
    if _device_type() != "cpu":  # the events of other accelerators cannot tell the time
        paddle.device.synchronize()
    return HostMoment()


def _peak_memory_mb() -> float:
    if _device_type() == "gpu":
        return paddle.device.cuda.max_memory_allocated() / _BYTES_PER_MB
    return peak_resident_mb()
