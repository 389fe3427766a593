"""`doctor --check`: trains the built-in model in each precision, and compares the fast path with the stock path."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.bench.launch.builtin import write_builtin_job
from paddle_trainers.checkpoint.manifest import checkpoint_folder
from paddle_trainers.framework import paddle
from paddle_trainers.generation.fast_decoders import FastDecoder
from paddle_trainers.generation.stock_decoders import StockDecoder
from paddle_trainers.jobs.build import build_job
from paddle_trainers.jobs.precision_check import PrecisionCheck
from paddle_trainers.parallel import ranks
from paddle_trainers.runners.fast_model import FastLanguageModel
from paddle_trainers.storage import read_json_object, write_json
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.inherited import has_flash_attention, on_cpu

# isort: split
from paddlenlp.trainer import TrainerCallback

_STEPS = 6
_SAVED_STEP = 4
_PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]]
_NEW_TOKENS = 8
_KEYS: dict[str, dict[str, object]] = {
    "float32": {},
    "bf16": {"bf16": True, "fp16_opt_level": "O2"},
    "fp16": {"fp16": True, "fp16_opt_level": "O2", "scale_loss": 1024},
}
# The largest relative gap that rounding explains. A GPU may run float32 products in TF32, which has the bits of fp16.
_LIMITS = {"float32": 5e-3, "bf16": 5e-2, "fp16": 1e-2}


def precision_checks() -> Iterator[PrecisionCheck]:
    """One for each precision that the device has. Every rank must take them all."""
    with _shared_folder() as folder:
        settings = ranks.on_first_rank(lambda: _write_job(folder))
        for precision in _precisions():
            yield _check(precision, settings, folder / precision)


def _write_job(folder: Path) -> dict[str, Any]:
    """With weights large enough that attention and positions matter. Returns its settings."""
    settings = read_json_object(write_builtin_job(folder))
    config_file = Path(settings["model_name_or_path"], "config.json")
    write_json(config_file, read_json_object(config_file) | {"initializer_range": 0.06, "num_hidden_layers": 2})
    settings |= {"benchmark": False, "max_steps": _STEPS, "save_steps": _SAVED_STEP, "report_to": "none"}
    return settings | {"per_device_train_batch_size": 4, "benchmark_warmup_steps": 2}


def _precisions() -> list[str]:
    if on_cpu():
        return ["float32", "bf16"]
    return ["float32", "bf16", "fp16"] if has_flash_attention() else ["float32", "fp16"]


@contextmanager
def _shared_folder() -> Iterator[Path]:
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.init_parallel_env()
    with ExitStack() as cleanup:
        yield Path(ranks.on_first_rank(lambda: cleanup.enter_context(tempfile.TemporaryDirectory())))
        ranks.gather(None)  # all are done with it


class _Run(TrainerCallback):
    """Trains as it is made, in silence, and keeps what is compared."""

    def __init__(self, settings: dict[str, Any], output_dir: Path, resume: Path | None = None) -> None:
        self.gradient = np.zeros(0)  # of the first step, end to end
        self.losses: list[float] = []
        with redirect_stdout(io.StringIO()):
            self.trainer = build_job(FinetuneArguments(**{**settings, "output_dir": str(output_dir)})).trainer
            self.trainer.add_callback(self)
            self.trainer.train(resume and str(resume))
        record = ranks.on_first_rank(lambda: read_json_object(output_dir / "benchmark.json"))
        self.tokens_per_second = record["tokens_per_second"]

    def on_optimizer_begin(self, *_: object, **__: object) -> None:
        self.losses.append(self.trainer.step_totals.loss)
        if len(self.losses) == 1:
            pieces = [parameter.grad.astype("float32").flatten() for parameter in self.trainer.model.parameters()]
            self.gradient = paddle.concat(pieces).numpy() / self.trainer.loss_scale()


def _check(precision: str, settings: dict[str, Any], folder: Path) -> PrecisionCheck:
    own = settings | _KEYS[precision]
    fast = _Run(own, folder / "fast")
    stock = _Run({**(settings if on_cpu() else own), "fast_path": False}, folder / "stock")  # a CPU's is float32
    resumed = _Run(own, folder / "resumed", checkpoint_folder(folder / "fast", _SAVED_STEP))
    gaps = {
        "loss": _gap(fast.losses, stock.losses),
        "gradient": _gap(fast.gradient, stock.gradient),
        "resume": _gap(resumed.losses, fast.losses[_SAVED_STEP:]),
        "generation": _generation_gap(fast.trainer),
    }
    by_rank = ranks.gather(gaps)
    worst = {name: float(np.max([each[name] for each in by_rank])) for name in gaps}
    return PrecisionCheck(precision, worst, _LIMITS[precision], fast.tokens_per_second, stock.tokens_per_second)


def _gap(found: np.ndarray | list[float], wanted: np.ndarray | list[float]) -> float:
    return float(np.linalg.norm(np.subtract(found, wanted)) / np.linalg.norm(wanted))


@paddle.no_grad()
def _generation_gap(trainer: BaseTrainer) -> float:
    """Between the two paths' logits, as both follow the fast path's greedy text."""
    model = trainer.model
    model.eval()
    options = trainer.forward_options()
    decoders = (FastDecoder(FastLanguageModel.of(model, options.dtype)), StockDecoder(model))
    rows = np.arange(len(_PROMPTS))
    gaps = []
    with options.autocast():
        logits = [decoder.start(_PROMPTS, _NEW_TOKENS + 1) for decoder in decoders]
        for _ in range(_NEW_TOKENS):
            fast, stock = (each.astype("float32").numpy() for each in logits)
            gaps.append(_gap(fast, stock))
            logits = [decoder.advance(rows, fast.argmax(axis=1)) for decoder in decoders]
    return float(np.max(gaps))
