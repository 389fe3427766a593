"""`doctor`: what is installed, what a run would use, and whether it computes rightly here.

Each line is printed as soon as it is known, and Paddle is imported only after the installation has been shown: a
broken one is what this is for, and it may end the process.
"""

import os
import platform
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata

from paddle_trainers import __version__
from paddle_trainers.console import say
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.precision_check import PrecisionCheck
from paddle_trainers.kernels.build import BuildError, find_compiler

_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "numpy")
_NARROWEST_COLUMN = 7


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` returns.

    Attributes:
        versions: Of Python, paddle-trainers and the packages under it. None for one that is not installed.
        compiler: The command that builds the CPU's kernels, or None if there is none.
        device: "cpu", or the GPUs' count and name.
        ranks: The number of processes.
        threads: Of each process.
        fused_operations: Those that run as one kernel.
        plain_operations: Those that run as their slower references.
        matmul_flops_per_second: The measured rate of float32 matrix products.
        fast_path: Whether the model that was named takes the fast path. None if none was named.
        stock_reason: Why it does not.
        checks: With `check`, one for each precision that the device has.
    """

    versions: dict[str, str | None]
    compiler: str | None
    device: str
    ranks: int
    threads: int
    fused_operations: list[str]
    plain_operations: list[str]
    matmul_flops_per_second: float
    fast_path: bool | None
    stock_reason: str | None
    checks: list[PrecisionCheck]

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not any(check.failures for check in self.checks)


def doctor(model: str | os.PathLike[str] | None = None, *, check: bool = False) -> Diagnosis:
    """Print what is installed and what a run here would use, and return the same facts.

    Args:
        model: A folder or a name on the Hugging Face Hub. It is loaded, to tell which path it would take.
        check: Also train a small model in each precision, and compare the fast path with the stock path.
    """
    versions = _show_versions()
    compiler = _show_compiler()

    from paddle_trainers.api.process_state import as_in_a_new_process

    with as_in_a_new_process():
        return _diagnose(versions, compiler, model, check)


def _diagnose(
    versions: dict[str, str | None], compiler: str | None, model: str | os.PathLike[str] | None, check: bool
) -> Diagnosis:
    from paddle_trainers.framework import paddle
    from paddle_trainers.kernels.dispatch import OPS, kernels_for
    from paddle_trainers.kernels.rate import matmul_rate
    from paddle_trainers.parallel.process import use_threads

    gpus = paddle.device.cuda.device_count() if paddle.get_device().startswith("gpu") else 0
    device = f"{gpus} x {paddle.device.cuda.get_device_name()}" if gpus else paddle.get_device()
    _show("device", device)
    ranks = paddle.distributed.get_world_size()
    _show("ranks", ranks)
    threads = use_threads()
    _show("threads", threads)

    fused = list(kernels_for().fused)
    plain = [op for op in OPS if op not in fused]
    _show("fused operations", ", ".join(fused) or "none")
    _show("plain operations", ", ".join(plain) or "none")
    rate = matmul_rate("float32")
    _show("matrix products", f"{rate / 1e9:.0f} GFLOP/s in float32")

    fast_path, stock_reason = _show_path(model)
    checks = _show_checks() if check else []
    return Diagnosis(versions, compiler, device, ranks, threads, fused, plain, rate, fast_path, stock_reason, checks)


def _show(name: str, value: object) -> None:
    say(f"{name:<18}{value}")


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _show_versions() -> dict[str, str | None]:
    _show("paddle-trainers", __version__)
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    versions = {name: _installed_version(name) for name in _PACKAGES}
    for name, version in versions.items():
        _show(name, version or "not installed")
    if versions["paddlepaddle"] and versions["paddlepaddle-gpu"]:
        raise UserError("paddlepaddle and paddlepaddle-gpu overwrite each other. Uninstall both, then install one.")
    return {"paddle-trainers": __version__, "python": platform.python_version(), **versions}


def _show_compiler() -> str | None:
    try:
        compiler = shlex.join(find_compiler())
    except BuildError as error:
        _show("compiler", error)
        return None
    _show("compiler", compiler)
    return compiler


def _show_path(model: str | os.PathLike[str] | None) -> tuple[bool | None, str | None]:
    """Returns whether the model takes the fast path, and why not."""
    from paddle_trainers.checkpoint.loading import load_model
    from paddle_trainers.models.families import supported_families
    from paddle_trainers.runners.choice import choose_path

    if model is None:
        fast = [model_type for model_type, family in supported_families().items() if family.fast_path()]
        _show("path", f"fast for {', '.join(fast)}; stock for other models; name a model to check it")
        return None, None
    path = choose_path(load_model(model, frozen=True))
    _show("path", "fast" if path.fast else f"stock, since {path.stock_reason}")
    return path.fast, path.stock_reason


def _show_checks() -> list[PrecisionCheck]:
    """Prints a Markdown table, a row at a time."""
    from paddle_trainers.jobs.self_check import precision_checks

    say(
        "\nThe relative gaps between the fast path and the stock path, and between a resumed run and an unbroken one:\n"
    )
    checks: list[PrecisionCheck] = []
    for check in precision_checks():
        row = {
            "precision": check.precision,
            **{name: f"{gap:.1e}" for name, gap in check.gaps.items()},
            "limit": f"{check.limit:.0e}",
            "tokens/s, fast": f"{check.fast_tokens_per_second:.0f}",
            "tokens/s, stock": f"{check.stock_tokens_per_second:.0f}",
            "result": f"FAILED: {', '.join(check.failures)}" if check.failures else "ok",
        }
        widths = [max(len(name), _NARROWEST_COLUMN) for name in row]
        if not checks:
            _show_row(row, widths)
            _show_row(["-" * width for width in widths], widths)
        _show_row(row.values(), widths)
        checks.append(check)
    return checks


def _show_row(cells: Iterable[str], widths: list[int]) -> None:
    say("| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) + " |")
