"""The fields of benchmark.json, the record of one training process. docs/reference/files.md says what each means."""

from typing import TypedDict

FORMAT_VERSION = 1
RECORD_NAME = "benchmark.json"
# A job also writes its record to the path in this variable, which is how `bench ab` finds it.
RECORD_VARIABLE = "PADDLE_TRAINERS_BENCHMARK_FILE"
# By these, `bench` tells our trainers how they are being measured, whatever command or script runs them.
COUNT_VARIABLE = "PADDLE_TRAINERS_COUNT_WORK"
LOCKSTEP_VARIABLE = "PADDLE_TRAINERS_IN_LOCKSTEP"
SCRATCH_VARIABLE = "PADDLE_TRAINERS_SCRATCH_DIR"  # takes the place of output_dir, which two live runs cannot share


class SpeedSummary(TypedDict):
    """Over the steps after warm-up. A rate is None when there was no step."""

    ips: float | None
    tokens_per_second: float | None
    step_seconds: float | None
    phase_seconds: dict[str, float | None]
    tokens: dict[str, int]
    model_flops_per_second: float | None
    matmul_flops_per_second: float | None
    matmul_share: float | None
    slowest_rank: int | None


class MachineInfo(TypedDict):
    cpu: str
    cores: int | None
    gpu: str | None
    memory_gb: int
    system: str


class LibraryVersions(TypedDict):
    paddle_trainers: str
    paddle: str | None
    paddle_commit: str | None
    paddlenlp: str | None
    python: str


class GitState(TypedDict):
    """All None outside a repository."""

    commit: str | None
    branch: str | None
    dirty: bool | None


class WorkCounts(TypedDict):
    """What CountedWorkCallback counts, as totals over `steps`."""

    steps: int
    operator_calls: int
    matmul_flops: int
    unsized_matmul_calls: int
    bytes_allocated: int
    operators: dict[str, int]  # calls, by the operator's name


class CountedWork(WorkCounts):
    padded_tokens: int


class RecordHeader(SpeedSummary, GitState):
    """A record without its steps."""

    format_version: int
    created: str
    peak_memory_mb: float | None
    warmup_steps: int
    ranks: int
    nodes: int  # release 0.1.0 did not say
    threads: int
    device: str
    machine: MachineInfo
    versions: LibraryVersions
    workload: dict[str, object]  # what must be equal for two runs to be comparable
    config: dict[str, object]
    counted_work: CountedWork | None


class BenchmarkRecord(RecordHeader):
    steps: dict[str, list[float | None]]  # a column for each field of StepSample
