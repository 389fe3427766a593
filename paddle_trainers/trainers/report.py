"""report.html of a run from Python: written as training ends, and again after each later evaluation."""

from collections.abc import Mapping
from pathlib import Path

from paddle_trainers.bench.records.outputs import read_final_results
from paddle_trainers.bench.reports.report import REPORT_NAME, is_report, write_run_report
from paddle_trainers.checkpoint.checkpointer import Checkpointer
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.console import is_first_rank, notice
from paddle_trainers.errors import UserError


class RunReport:
    """A trainer that has not trained writes none, since the report in its folder may be another model's."""

    def __init__(self, checkpointer: Checkpointer, settings: TrainerSettings) -> None:
        self.enabled = True  # off where a command writes the report itself, after all its evaluations
        self._checkpointer = checkpointer
        self._settings = settings
        self._results: dict[str, object] | None = None  # of the present weights, once a training has ended

    def begin_training(self) -> None:
        self._results = None

    def close_training(self, results: Mapping[str, object]) -> None:
        """Takes the training's closing figures. `write` follows once benchmark.json is there."""
        self._results = {
            **results,
            "metric_tokenizer": self._settings.metric_tokenizer,
            "metric_lowercase": self._settings.metric_lowercase,
        }

    def add_scores(self, scores: Mapping[str, object]) -> None:
        if self._results is not None:
            self._results.update(scores)
            self.write()

    def write(self) -> None:
        """It never raises for a file, since the program may have yet to save its model."""
        if self._results is None or not self.enabled or not is_first_rank():
            return
        folder = self._checkpointer.outputs_folder
        path = folder / REPORT_NAME
        try:
            if path.exists() and not is_report(path):
                notice(f"{path} is not from a run, so no report is written. Move it to get one.")
                return
            results = {**self._standing_results(folder), **self._results}
            results.pop("progress_or_epoch", None)
            write_run_report(folder, title=self._checkpointer.output_dir.resolve().name, results=results)
        except (UserError, OSError) as error:
            notice(f"{REPORT_NAME} was not written. {error}")

    def _standing_results(self, folder: Path) -> dict[str, object]:
        """A finished run that is resumed ends on the same weights, so the folder's scores still hold."""
        claim = self._checkpointer.claim
        return read_final_results(folder) if claim.resume and claim.keeps_result else {}
