"""`profiler_options`: Paddle's profiler over a range of steps."""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from paddle_trainers.console import is_first_rank, notice, say
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import paddle
from paddle_trainers.storage import staged

_DEFAULTS = {
    "batch_range": "[10,20]",
    "profile_path": "",
    "exit_on_finished": "true",
    "timer_only": "",
    "record_shapes": "",
}
_UNUSED = ("state", "sorted_key", "tracer_option")  # Paddle's benchmark harness passes these to an older profiler


def _parse(text: str) -> dict[str, str]:
    options = dict(_DEFAULTS)
    for pair in filter(str.strip, text.split(";")):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or name not in (*_DEFAULTS, *_UNUSED):
            raise UserError(
                f"profiler_options has {pair.strip()!r}.{nearest(name, _DEFAULTS)} It takes key=value pairs joined by "
                f"';', with the keys {', '.join(_DEFAULTS)}."
            )
        options[name] = value
    return options


def _flag(options: dict[str, str], name: str, default: bool) -> bool:
    value = options[name].lower()
    if value not in ("", "true", "t", "yes", "1", "false", "f", "no", "0"):
        raise UserError(f"In profiler_options, {name} must be true or false, not {options[name]!r}.")
    return value in ("true", "t", "yes", "1") if value else default


class StepProfiler:
    """Covers the steps after the first of `batch_range`, up to and including its second."""

    def __init__(self, text: str) -> None:
        options = _parse(text)
        bounds = re.fullmatch(r"\[?\s*(\d{1,9})\s*,\s*(\d{1,9})\s*\]?", options["batch_range"])
        if not bounds or int(bounds[1]) >= int(bounds[2]):
            raise UserError(f"In profiler_options, batch_range must be like [10,20], not {options['batch_range']!r}.")
        self.steps, self.path = range(int(bounds[1]) + 1, int(bounds[2]) + 1), options["profile_path"]
        self.exits, self.shapes = _flag(options, "exit_on_finished", True), _flag(options, "record_shapes", False)
        self.timer_only = _flag(options, "timer_only", False)
        self._profiler: Any = None
        self._began = False

    def before_step(self, step: int) -> None:
        if step in self.steps and not self._began:
            self._began = True
            self._profiler = paddle.profiler.Profiler(
                timer_only=self.timer_only, record_shapes=self.shapes, on_trace_ready=lambda profiler: None
            )
            self._profiler.start()

    def after_step(self, step: int, output_dir: Path) -> bool:
        """Whether the run should end here."""
        if self._profiler is not None:
            self._profiler.step()
        if step != self.steps[-1]:
            return False
        self.finish(output_dir)
        return self.exits

    def finish(self, output_dir: Path) -> None:
        if not self._began:
            notice(f"Nothing was profiled: the run took no step from {self.steps[0]} to {self.steps[-1]}.")
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        cost = re.search(r"batch_cost: (\S+)", profiler.step_info())
        with redirect_stdout(io.StringIO()):  # its table has a line that a log parser would take for a step
            profiler.stop()
        if self.timer_only:
            say(f"The profiled steps took {cost[1] if cost else 0} s each.")
            return
        path = Path(self.path).expanduser() if self.path else output_dir / "profile.json"
        path = path if is_first_rank() else path.with_name(f"{path.name}.rank{paddle.distributed.get_rank()}")
        with staged(path) as partial:
            profiler.export(str(partial), format="json")
        say(f"The trace is in {path}. Open it in Perfetto or chrome://tracing.")
