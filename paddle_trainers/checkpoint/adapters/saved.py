"""What a folder of adapters holds, whoever wrote it. Imports no Paddle."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.adapters.composition import Fuse, Setup
from paddle_trainers.config.adapter_types import Config
from paddle_trainers.models.head_spec import HeadSpec

Arrays = Callable[[], Iterable[tuple[str, np.ndarray]]]  # reads the weights, in our names and shapes


@dataclass
class SavedPart:
    config: Config
    arrays: Arrays
    fuse: Fuse | None = None
    trained: bool = False


@dataclass
class Saved:
    """`backbone` has what is known of the model's model_type, hidden_size, layers and digest."""

    folder: Path
    base_name: str | None
    backbone: dict[str, Any]
    parts: dict[str, SavedPart] = field(default_factory=dict)  # each fusion after its members
    heads: dict[str, tuple[HeadSpec, Arrays]] = field(default_factory=dict)
    active: Setup | None = None
    active_head: str | None = None
    foreign: bool = False  # written by the adapters library
