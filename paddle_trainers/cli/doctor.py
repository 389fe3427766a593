"""`doctor [MODEL]`: what is installed, and what a run would use."""

import argparse
import platform
import shlex
from importlib import metadata

from paddle_trainers import __version__
from paddle_trainers.errors import UserError
from paddle_trainers.kernels.build import BuildError, find_compiler


def _show(name: str, value: object) -> None:
    print(f"{name:<18}{value}", flush=True)


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="paddle-trainers doctor", description="Show what a run here would use.")
    parser.add_argument("model", nargs="?", help="also load this model, and say which path it would take")
    args = parser.parse_args(argv)

    _show("paddle-trainers", __version__)
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    versions = {name: _installed(name) for name in ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "numpy")}
    for name, version in versions.items():
        _show(name, version or "not installed")
    if versions["paddlepaddle"] and versions["paddlepaddle-gpu"]:
        raise UserError("paddlepaddle and paddlepaddle-gpu overwrite each other. Uninstall both, then install one.")
    try:
        _show("compiler", shlex.join(find_compiler()))
    except BuildError as error:
        _show("compiler", error)

    from paddle_trainers.checkpoint.loading import load_model
    from paddle_trainers.framework import paddle
    from paddle_trainers.kernels.dispatch import OPS, kernels_for
    from paddle_trainers.kernels.rate import matmul_rate
    from paddle_trainers.parallel.process import use_threads
    from paddle_trainers.runners.llama_layers import unsupported_reason

    gpus = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    _show("device", f"{gpus} x {paddle.device.cuda.get_device_name()}" if gpus else paddle.get_device())
    _show("threads", use_threads())
    fused = kernels_for().fused
    _show("fused operations", ", ".join(fused) or "none")
    _show("plain operations", ", ".join(slot for slot in OPS if slot not in fused) or "none")
    _show("matrix products", f"{matmul_rate('float32') / 1e9:.0f} GFLOP/s in float32")
    if args.model is None:
        _show("path", "fast for a Llama, stock for other models; name a model to check it")
    else:
        reason = unsupported_reason(load_model(args.model))
        _show("path", f"stock, since {reason}" if reason else "fast")
    return 0
