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


def speed_of(steps: Sequence[StepSample], num_devices: int) -> dict[str, float]:
    """The speed of these steps. Rows are counted per device, and tokens over all of them."""
    reader = AverageStatistical()
    rows = AverageStatistical()
    tokens = AverageStatistical()
    for step in steps:
        reader.record(step.reader)
        rows.record(step.seconds, step.rows / num_devices)
        tokens.record(step.seconds, step.real_tokens)
    return {
        "avg_reader_cost": reader.get_average(),
        "avg_batch_cost": rows.get_total_time() / len(steps),
        "avg_samples": rows.get_total_cnt() / len(steps),
        "ips": rows.get_average_per_sec(),
        "tokens_per_second": tokens.get_average_per_sec(),
    }


def step_line(step: int, max_steps: int, logs: Mapping[str, float]) -> str:
    """The fields that the parser reads come first, in a fixed order. Ours follow them."""
    fields = [
        f"global step {step} / {max_steps}",
        f"loss: {logs['loss']:f}",
        f"avg_reader_cost: {logs['avg_reader_cost']:.5f} sec",
        f"avg_batch_cost: {logs['avg_batch_cost']:.5f} sec",
        f"avg_samples: {logs['avg_samples']:.5f}",
        f"ips: {logs['ips']:.5f} sample/sec",
    ]
    on_gpu = "max_mem_reserved_mb" in logs
    if on_gpu:
        fields.append(f"max_mem_reserved: {logs['max_mem_reserved_mb']:.0f} MB")
        fields.append(f"max_mem_allocated: {logs['peak_memory_mb']:.0f} MB")
    if "ppl" in logs:
        ppl = logs["ppl"]
        fields.append(f"ppl: {ppl:.4f}" if ppl < 1e9 else f"ppl: {ppl:.4e}")
    for name, logged in {"reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}.items():
        if logged in logs:
            fields.append(f"{name}: {logs[logged]:.4f}")
    fields.append(f"tokens_per_second: {logs['tokens_per_second']:.1f}")
    if not on_gpu:
        fields.append(f"peak_memory: {logs['peak_memory_mb']:.0f} MB")
    return ", ".join(fields)
