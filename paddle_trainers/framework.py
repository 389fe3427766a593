"""Imports Paddle and PaddleNLP quietly, or says how to install them.

Modules that need either take `paddle` from here, before any import from `paddlenlp`.
"""

import logging
import os
import sys
import traceback
import warnings
from importlib.util import find_spec
from pathlib import Path
from types import FrameType

import huggingface_hub.constants  # noqa: F401  (it finds the user's token and models while HOME is still theirs)

from paddle_trainers.errors import UserError
from paddle_trainers.home import writable_home
from paddle_trainers.launcher import tidy_after_launcher


class PaddleMissing(UserError, ImportError):
    """No usable Paddle is installed."""


_INSTALL = (
    "For a CPU, run: pip install 'paddlepaddle>=3.0'. For a GPU, install paddlepaddle-gpu 3.x from Paddle's own "
    "index (https://www.paddlepaddle.org.cn/en/install/quick). Install only one of the two."
)

if find_spec("paddle") is None:
    raise PaddleMissing(f"PaddlePaddle is not installed. {_INSTALL}")


def _unlock_mkl() -> None:
    """Paddle's MKL uses no wide vectors on AMD unless told which it has, and is then 4 to 7 times slower."""
    try:
        words = set(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    except OSError:
        return
    if {"AuthenticAMD", "avx2", "fma"} <= words:
        has_avx512 = {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"} <= words
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "7" if has_avx512 else "5")


tidy_after_launcher()
_unlock_mkl()
os.environ.setdefault("GLOG_minloglevel", "2")
# Paddle's import warns about ccache and distutils, and about any OMP_NUM_THREADS but 1. Threads are set later.
_omp_threads = os.environ.get("OMP_NUM_THREADS")
os.environ["OMP_NUM_THREADS"] = "1"
with writable_home(), warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import paddle

    if paddle.__version__.startswith(("1.", "2.")):
        raise PaddleMissing(f"PaddlePaddle {paddle.__version__} is too old: PaddleNLP needs 3.0 or newer. {_INSTALL}")

    import paddlenlp.trainer  # noqa: F401
    from paddle import nn
    from paddlenlp.utils.log import logger
if _omp_threads is not None:
    os.environ["OMP_NUM_THREADS"] = _omp_threads

_LEVEL_NOT_CHOSEN = logging.DEBUG - 1  # lets through what PaddleNLP's default does, and no user sets it
_LIBRARIES = {"paddle", "paddlenlp", "decorator", *sys.stdlib_module_names}


def _only_passes_on(frame: FrameType) -> bool:
    """Whether this is a library's code, or code of ours that stands in for PaddleNLP's."""
    module = frame.f_globals.get("__name__", "")
    stands_in = module == "paddle_trainers.models.patches" or frame.f_code.co_name == "print_config"
    return stands_in or module.partition(".")[0] in _LIBRARIES


def _is_for_the_user(record: logging.LogRecord) -> bool:
    """PaddleNLP narrates every call. Those that we make stay quiet, unless the user has set the logger's level."""
    if record.levelno >= logging.WARNING or logger.logger.level != _LEVEL_NOT_CHOSEN:
        return True
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not _only_passes_on(frame):
            return str(frame.f_globals.get("__package__")).partition(".")[0] != "paddle_trainers"
    return False


if logger.logger.level == logging.DEBUG:
    logger.logger.setLevel(_LEVEL_NOT_CHOSEN)
logger.logger.addFilter(_is_for_the_user)
# Fleet narrates its set-up, and sets its loggers' levels as it starts. Sharding speaks through the root logger.
paddle.distributed.fleet.utils.log_util.logger.addFilter(lambda record: record.levelno >= logging.ERROR)
logging.getLogger().addFilter(lambda record: record.levelno >= logging.ERROR or record.module != "group_sharded")
paddle.distributed.parallel._print_modified_flags = lambda flags: None  # it lists those that Paddle itself has set
# What Paddle says of its own and PaddleNLP's calls in every valid run.
for _message in (
    "nccl reduce_avg requires",
    "Current global rank .* is not in group _default_pg",
    "No shared comm will be constructed",
    "(?s).*(swiglu|MixPrecisionScaler).* is deprecated",
):
    warnings.filterwarnings("ignore", message=_message)

__all__ = ["nn", "paddle"]
