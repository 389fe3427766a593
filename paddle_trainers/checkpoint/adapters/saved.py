"""What a folder of adapters holds, whoever wrote it. Imports no Paddle."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from paddle_trainers.adapters.composition import Fuse, Setup
from paddle_trainers.config.adapter_types import AdapterConfig
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.weights import NamedArray

ReadArrays: TypeAlias = Callable[[], Iterable[NamedArray]]  # gives the weights in our names and shapes


@dataclass
class SavedModule:
    """An adapter, or with `fuse` a fusion."""

    config: AdapterConfig
    read_arrays: ReadArrays
    fuse: Fuse | None = None
    trained: bool = False


class SavedHead(NamedTuple):
    spec: HeadSpec
    read_arrays: ReadArrays


@dataclass
class SavedAdapters:
    """`backbone` has what is known of the model's model_type, hidden_size, layers and digest."""

    folder: Path
    base_name: str | None
    backbone: dict[str, Any]
    modules: dict[str, SavedModule] = field(default_factory=dict)  # each fusion after its members
    heads: dict[str, SavedHead] = field(default_factory=dict)
    active: Setup | None = None
    active_head: str | None = None
    from_library: bool = False  # written by the `adapters` library
