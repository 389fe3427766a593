"""`profiler_options`: Paddle's profiler over a range of steps."""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

from paddle_trainers.console import is_first_rank, notice, say
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import paddle
from paddle_trainers.storage import staged

_KEYS = ("batch_range", "profile_path", "exit_on_finished", "timer_only", "record_shapes")
_IGNORED_KEYS = ("state", "sorted_key", "tracer_option")  # Paddle's benchmark harness passes these to an older profiler
_DEFAULT_BATCH_RANGE = "[10,20]"
_BATCH_RANGE = re.compile(r"\[?\s*(\d{1,9})\s*,\s*(\d{1,9})\s*\]?")


class StepProfiler:
    """Covers the steps after the first of `batch_range`, up to and including its second."""

    def __init__(self, text: str) -> None:
        options = _parse_options(text)
        self.steps = _parse_batch_range(options.get("batch_range", _DEFAULT_BATCH_RANGE))
        self.profile_path = options.get("profile_path")
        self.exit_on_finished = _parse_flag(options, "exit_on_finished", default=True)
        self.record_shapes = _parse_flag(options, "record_shapes", default=False)
        self.timer_only = _parse_flag(options, "timer_only", default=False)
        self._profiler: paddle.profiler.Profiler | None = None  # while it runs
        self._has_begun = False

    def before_step(self, step: int) -> None:
        if step in self.steps and not self._has_begun:
            self._has_begun = True
            self._profiler = paddle.profiler.Profiler(
                timer_only=self.timer_only, record_shapes=self.record_shapes, on_trace_ready=lambda _: None
            )
            self._profiler.start()

    def after_step(self, step: int, output_dir: Path) -> bool:
        """Whether the run should end here."""
        if self._profiler is not None:
            self._profiler.step()
        if step != self.steps[-1]:
            return False
        self.finish(output_dir)
        return self.exit_on_finished

    def finish(self, output_dir: Path) -> None:
        if not self._has_begun:
            notice(f"Nothing was profiled: the run took no step from {self.steps[0]} to {self.steps[-1]}.")
        if self._profiler is None:
            return
        profiler = self._profiler
        self._profiler = None
        batch_cost = re.search(r"batch_cost: (\S+)", profiler.step_info())
        with redirect_stdout(io.StringIO()):  # its table has a line that a log parser would take for a step
            profiler.stop()

        if self.timer_only:
            say(f"The profiled steps took {batch_cost[1] if batch_cost else 0} s each.")
            return
        path = self._trace_path(output_dir)
        with staged(path) as partial:
            profiler.export(str(partial), format="json")
        say(f"The trace is in {path}. Open it in Perfetto or chrome://tracing.")

    def _trace_path(self, output_dir: Path) -> Path:
        path = Path(self.profile_path).expanduser() if self.profile_path else output_dir / "profile.json"
        if is_first_rank():
            return path
        return path.with_name(f"{path.name}.rank{paddle.distributed.get_rank()}")


def _parse_options(text: str) -> dict[str, str]:
    options = {}
    for pair in text.split(";"):
        if not pair.strip():
            continue
        name, equals, value = pair.partition("=")
        name = name.strip()
        if not equals or name not in _KEYS + _IGNORED_KEYS:
            raise UserError(
                f"profiler_options has {pair.strip()!r}.{nearest(name, _KEYS)} It takes key=value pairs joined by "
                f"';', with the keys {', '.join(_KEYS)}."
            )
        options[name] = value.strip()
    return options


def _parse_batch_range(text: str) -> range:
    bounds = _BATCH_RANGE.fullmatch(text)
    if bounds is None or int(bounds[1]) >= int(bounds[2]):
        raise UserError(f"In profiler_options, batch_range must be like [10,20], not {text!r}.")
    return range(int(bounds[1]) + 1, int(bounds[2]) + 1)


def _parse_flag(options: dict[str, str], name: str, *, default: bool) -> bool:
    value = options.get(name, "")
    if not value:
        return default
    if value.lower() in ("true", "t", "yes", "1"):
        return True
    if value.lower() in ("false", "f", "no", "0"):
        return False
    raise UserError(f"In profiler_options, {name} must be true or false, not {value!r}.")
