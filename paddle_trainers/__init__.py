"""Fine-tuning for PaddlePaddle. Names load on first use, so that importing the package does not import Paddle."""

import os
import sys

import lazy_loader

from paddle_trainers.moved import MovedModules

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # the names in __init__.pyi

sys.meta_path.insert(0, MovedModules())
# PaddleNLP and the Parquet reader import pyarrow, whose allocator would reserve 1 GiB of any ulimit that has room.
os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "0")
