"""Runs each of several jobs once a round: in lockstep if they can, and otherwise one after the other."""

from collections.abc import Mapping

from paddle_trainers.bench.launch.lockstep import NotInLockstep, PacedJob, PlannedRun, run_in_lockstep
from paddle_trainers.bench.launch.process import run_alone
from paddle_trainers.bench.launch.watchdog import Watchdog
from paddle_trainers.bench.records.logs import JobFailed
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.console import say
from paddle_trainers.storage import remove


class Rounds:
    """`timeout` is for one run, and `warmup_steps` of None leaves that to the job.

    The jobs of a sweep each have an `output_dir` of their own, and one's failure is noted in `failed`. Otherwise the
    jobs may name one folder, so in lockstep they get scratch folders, and a failure is raised.
    """

    def __init__(
        self,
        watchdog: Watchdog,
        timeout: float | None,
        *,
        lockstep: bool,
        warmup_steps: int | None = None,
        is_sweep: bool = False,
    ) -> None:
        self.lockstep = lockstep
        self.notes: list[str] = []
        self.failed: dict[str, JobFailed] = {}
        self._watchdog = watchdog
        self._timeout = timeout
        self._warmup_steps = warmup_steps
        self._is_sweep = is_sweep
        self._finished = 0
        self._may_start_together = False

    def run(self, planned: Mapping[str, PlannedRun]) -> dict[str, MeasuredRun]:
        """Each round starts with the next job, so that none always goes first."""
        labels = list(planned)
        first = self._finished % len(labels)
        ordered = {label: planned[label] for label in labels[first:] + labels[:first]}
        runs = self._in_lockstep(ordered) if self.lockstep and len(ordered) > 1 else None
        if runs is None:
            runs = self._in_turns({label: run for label, run in ordered.items() if label not in self.failed})
        self._finished += 1
        return {label: run.with_warmup(self._warmup_steps) for label, run in runs.items()}

    def _in_turns(self, planned: Mapping[str, PlannedRun]) -> dict[str, MeasuredRun]:
        runs = {}
        for label, (command, folder) in planned.items():
            try:
                runs[label] = run_alone(command, folder, self._timeout, self._watchdog).read()
            except JobFailed as error:
                self._fail(label, error)
        return runs

    def _in_lockstep(self, planned: Mapping[str, PlannedRun]) -> dict[str, MeasuredRun] | None:
        """None if that does not work. It is then not tried again."""
        try:
            return self._try_lockstep(planned)
        except NotInLockstep as reason:
            self.lockstep = False
            self.notes.append(f"Not in lockstep, since {reason}. The jobs run one after the other, which is noisier.")
            say(self.notes[-1])
        for label, run in planned.items():
            if label not in self.failed:
                remove(run.folder)
        return None

    def _try_lockstep(self, planned: Mapping[str, PlannedRun]) -> dict[str, MeasuredRun]:
        is_trial = self._finished == 0
        apart = planned if self._is_sweep else {label: _with_scratch(run) for label, run in planned.items()}
        one_by_one = not self._may_start_together
        jobs = run_in_lockstep(apart, self._watchdog, self._timeout, one_by_one=one_by_one, keep_going=self._is_sweep)
        for label, paced in jobs.items():
            if not paced.job.has_failed:
                continue
            if is_trial and not paced.job.timed_out:
                self._require_failure_alone(label, planned[label])
            else:
                self._fail(label, paced.job.error())
        runs = {label: paced.read() for label, paced in jobs.items() if label not in self.failed}
        if is_trial:
            self._may_start_together = all(self._pauses_in_warmup(jobs[label], run) for label, run in runs.items())
        return runs

    def _pauses_in_warmup(self, paced: PacedJob, run: MeasuredRun) -> bool:
        """If not, as with a line every fifth step, jobs that started together would slow each other's timed steps."""
        timed_steps = run.with_warmup(self._warmup_steps).measured("step")
        return bool((timed_steps > paced.turns[0].step).all())

    def _require_failure_alone(self, label: str, run: PlannedRun) -> None:
        remove(run.folder)
        if self._in_turns({label: run}):
            raise NotInLockstep("a job fails in lockstep and not alone, as when two need one port, folder or GPU")

    def _fail(self, label: str, error: JobFailed) -> None:
        if not self._is_sweep:
            raise error
        self.failed[label] = error


def _with_scratch(run: PlannedRun) -> PlannedRun:
    return PlannedRun(run.command.with_scratch(run.folder), run.folder)
