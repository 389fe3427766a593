"""Values as a Python program gives them, in the forms that a config file would hold."""

import os
from collections.abc import Mapping
from enum import Enum

import numpy as np


def as_plain(value: object) -> object:
    """Paths become text, NumPy's numbers Python's, and tuples, sets and arrays lists."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(as_plain, value), key=str)
    if isinstance(value, list | tuple | range):
        return list(map(as_plain, value))
    if isinstance(value, Mapping):
        return {as_plain(key): as_plain(item) for key, item in value.items()}
    return value
