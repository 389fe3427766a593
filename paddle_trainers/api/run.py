"""What `finetune` returns. Imports no Paddle."""

from dataclasses import dataclass, field
from pathlib import Path

from paddle_trainers import run_files
from paddle_trainers.bench.records.outputs import read_json_lines
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object
from paddle_trainers.tasks.records import OutputRecord

_RECORD_FILES = {"dev": ("generated_output.json", "eval_output.json"), "test": ("test_output.json",)}


@dataclass(frozen=True)
class Run:
    """A finished run. It holds no weights, and stands for its folder wherever a path is taken: `load_model(run)`.

    Attributes:
        output_dir: The folder with the weights, the tokenizer, the settings and report.html.
        metrics: The final figures by name, such as `train_loss`, `eval_loss` and, with `do_predict`, `test_loss`.
        history: Each logged step and each evaluation, in order, with its `step` and `epoch`.
    """

    output_dir: Path
    metrics: dict[str, float]
    history: list[dict[str, float]] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.output_dir)

    def predictions(self, split: str = "dev") -> list[OutputRecord]:
        """A dict for each row of dev or test. A language model's has `src`, `output` and `tgt`."""
        if split not in _RECORD_FILES:
            raise UserError(f"A run has predictions for {' and '.join(_RECORD_FILES)}, not for {split!r}.")
        for path in run_files.files_in(self.output_dir, _RECORD_FILES[split]):
            return list(read_json_lines(path))
        needed = "do_eval" if split == "dev" else "do_predict"
        raise UserError(
            f"{self.output_dir} has no predictions for {split}. They need {needed}, and with a language model "
            "eval_with_do_generation too."
        )


def read_run(output_dir: Path, outputs_folder: Path | None) -> Run:
    """`outputs_folder` has its scores and its log, if it wrote any."""
    if outputs_folder is None:
        return Run(output_dir, {}, [])
    results_file = outputs_folder / run_files.RESULTS_FILE
    results = read_json_object(results_file) if results_file.exists() else {}
    metrics = {name: value for name, value in results.items() if type(value) in (int, float)}
    return Run(output_dir, metrics, list(read_json_lines(outputs_folder / run_files.LOG_FILE)))
