"""`doctor [MODEL] [--check]`: what is installed, what a run would use, and whether it computes rightly here.

Paddle is imported only after the installation has been shown, since a broken one is what this command is for.
"""

import argparse
import platform
import shlex
from collections.abc import Iterable
from importlib import metadata

from paddle_trainers import __version__
from paddle_trainers.console import say
from paddle_trainers.errors import UserError
from paddle_trainers.kernels.build import BuildError, find_compiler

_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "numpy")
_NARROWEST_COLUMN = 7


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="paddle-trainers doctor", description="Show what a run here would use.")
    parser.add_argument("model", nargs="?", help="also load this model, and say which path it would take")
    parser.add_argument(
        "--check", action="store_true", help="also train a small model in each precision, on both paths"
    )
    args = parser.parse_args(argv)

    _show_installation()
    _show_device()
    _show("path", _paths_by_family() if args.model is None else _path_of(args.model))
    return _show_checks() if args.check else 0


def _show(name: str, value: object) -> None:
    say(f"{name:<18}{value}")


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _show_installation() -> None:
    _show("paddle-trainers", __version__)
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    versions = {name: _installed_version(name) for name in _PACKAGES}
    for name, version in versions.items():
        _show(name, version or "not installed")
    if versions["paddlepaddle"] and versions["paddlepaddle-gpu"]:
        raise UserError("paddlepaddle and paddlepaddle-gpu overwrite each other. Uninstall both, then install one.")
    try:
        _show("compiler", shlex.join(find_compiler()))
    except BuildError as error:
        _show("compiler", error)


def _show_device() -> None:
    from paddle_trainers.framework import paddle
    from paddle_trainers.kernels.dispatch import OPS, kernels_for
    from paddle_trainers.kernels.rate import matmul_rate
    from paddle_trainers.parallel.process import use_threads

    gpus = paddle.device.cuda.device_count() if paddle.get_device().startswith("gpu") else 0
    _show("device", f"{gpus} x {paddle.device.cuda.get_device_name()}" if gpus else paddle.get_device())
    _show("ranks", paddle.distributed.get_world_size())
    _show("threads", use_threads())
    fused = kernels_for().fused
    _show("fused operations", ", ".join(fused) or "none")
    _show("plain operations", ", ".join(op for op in OPS if op not in fused) or "none")
    _show("matrix products", f"{matmul_rate('float32') / 1e9:.0f} GFLOP/s in float32")


def _paths_by_family() -> str:
    from paddle_trainers.models.families import supported_families

    fast = [model_type for model_type, family in supported_families().items() if family.fast_path()]
    return f"fast for {', '.join(fast)}; stock for other models; name a model to check it"


def _path_of(name_or_path: str) -> str:
    from paddle_trainers.checkpoint.loading import load_model
    from paddle_trainers.runners.choice import choose_path

    path = choose_path(load_model(name_or_path, frozen=True))
    return "fast" if path.fast else f"stock, since {path.stock_reason}"


def _show_checks() -> int:
    """Prints a Markdown table, a row at a time. Returns the exit status."""
    from paddle_trainers.jobs.self_check import findings

    say(
        "\nThe relative gaps between the fast path and the stock path, and between a resumed run and an unbroken one:\n"
    )
    rows: list[dict[str, str]] = []
    for finding in findings():
        failures = finding.failures()
        row = {
            "precision": finding.precision,
            **{name: f"{gap:.1e}" for name, gap in finding.gaps.items()},
            "limit": f"{finding.limit:.0e}",
            "tokens/s, fast": f"{finding.fast_tokens_per_second:.0f}",
            "tokens/s, stock": f"{finding.stock_tokens_per_second:.0f}",
            "result": f"FAILED: {', '.join(failures)}" if failures else "ok",
        }
        widths = [max(len(name), _NARROWEST_COLUMN) for name in row]
        if not rows:
            _show_row(row, widths)
            _show_row(["-" * width for width in widths], widths)
        _show_row(row.values(), widths)
        rows.append(row)
    return int(any(row["result"] != "ok" for row in rows))


def _show_row(cells: Iterable[str], widths: list[int]) -> None:
    say("| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) + " |")
