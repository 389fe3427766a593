"""`doctor [MODEL]`: what is installed, and what a run would use.

Paddle is imported only after the installation has been shown, since a broken one is what this command is for.
"""

import argparse
import platform
import shlex
from importlib import metadata

from paddle_trainers import __version__
from paddle_trainers.errors import UserError
from paddle_trainers.kernels.build import BuildError, find_compiler

_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "numpy")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="paddle-trainers doctor", description="Show what a run here would use.")
    parser.add_argument("model", nargs="?", help="also load this model, and say which path it would take")
    args = parser.parse_args(argv)

    _show_installation()
    _show_device()
    _show("path", _paths_by_family() if args.model is None else _path_of(args.model))
    return 0


def _show(name: str, value: object) -> None:
    print(f"{name:<18}{value}", flush=True)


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

    path = choose_path(load_model(name_or_path))
    return "fast" if path.fast else f"stock, since {path.stock_reason}"
