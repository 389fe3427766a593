"""The step line, which Paddle's benchmark parser reads: it takes the word after `ips:`, and after the last `loss:`."""

from collections.abc import Mapping, Sequence

from paddle_trainers.timing import StepSample


class AverageStatistical:
    """Sums of times and of counts."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.total_cnt: float = 0
        self.time = 0.0

    def record(self, val: float, cnt: float = 1) -> None:
        self.time += val
        self.total_cnt += cnt

    def get_average(self) -> float:
        """Time per count."""
        return self.time / self.total_cnt if self.total_cnt else 0

    def get_average_per_sec(self) -> float:
        """Count per time."""
        return self.total_cnt / self.time if self.time else 0

    def get_total_cnt(self) -> float:
        return self.total_cnt

    def get_total_time(self) -> float:
        return self.time


def speed(steps: Sequence[StepSample], devices: int) -> dict[str, float]:
    """The speed of these steps. Rows are counted per device, and tokens over all of them."""
    reader, rows, tokens = AverageStatistical(), AverageStatistical(), AverageStatistical()
    for step in steps:
        reader.record(step.reader)
        rows.record(step.seconds, step.rows / devices)
        tokens.record(step.seconds, step.real_tokens)
    return {
        "avg_reader_cost": reader.get_average(),
        "avg_batch_cost": rows.get_total_time() / len(steps),
        "avg_samples": rows.get_total_cnt() / len(steps),
        "ips": rows.get_average_per_sec(),
        "tokens_per_second": tokens.get_average_per_sec(),
    }


def step_line(step: int, steps: int, logs: Mapping[str, float]) -> str:
    line = (
        f"global step {step} / {steps}, loss: {logs['loss']:f}, avg_reader_cost: {logs['avg_reader_cost']:.5f} sec, "
        f"avg_batch_cost: {logs['avg_batch_cost']:.5f} sec, avg_samples: {logs['avg_samples']:.5f}, "
        f"ips: {logs['ips']:.5f} sample/sec"
    )
    on_gpu = "max_mem_reserved_mb" in logs
    if on_gpu:
        line += f", max_mem_reserved: {logs['max_mem_reserved_mb']:.0f} MB"
        line += f", max_mem_allocated: {logs['peak_memory_mb']:.0f} MB"
    if "ppl" in logs:
        line += f", ppl: {logs['ppl']:{'.4f' if logs['ppl'] < 1e9 else '.4e'}}"
    line += f", tokens_per_second: {logs['tokens_per_second']:.1f}"
    return line if on_gpu else f"{line}, peak_memory: {logs['peak_memory_mb']:.0f} MB"
