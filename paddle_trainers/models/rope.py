"""Rotary positions (RoPE): the frequencies that a config asks for, and the angles that they give. Imports no Paddle."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.errors import UserError

ORIGINAL_LENGTH = "original_max_position_embeddings"
Scaling = Mapping[str, Any]  # a config's `rope_scaling`


@dataclass(frozen=True, eq=False)
class Rope:
    """Pair i of a head turns by position x `frequencies[i]`. Pairs beyond these do not turn."""

    frequencies: np.ndarray
    magnitude: float = 1.0  # multiplies the cosines and the sines
    interleaved: bool = False  # a pair is two neighbours, and not a number from each half
    # LongRoPE: every token of a row of more than `short_length` tokens takes these frequencies instead.
    long_frequencies: np.ndarray | None = None
    short_length: int | None = None

    def cos_and_sin(self, positions: np.ndarray, row_lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With a last axis of pairs. `row_lengths` has the length of each token's row."""
        frequencies = self.frequencies
        if self.long_frequencies is not None:
            frequencies = np.where(row_lengths[..., None] > self.short_length, self.long_frequencies, frequencies)
        angles = positions[..., None].astype(np.float32) * frequencies.astype(np.float32)
        magnitude = np.float32(self.magnitude)
        return np.cos(angles) * magnitude, np.sin(angles) * magnitude


def make_rope(theta: float, width: int, scaling: Scaling | None = None, context_length: int = 0) -> Rope:
    """For the first `width` numbers of each head. A `scaling` has passed `check_scaling`, and needs the context."""
    frequencies = float(theta) ** -(np.arange(0, width, 2) / width)
    if not scaling:
        return Rope(frequencies)
    scaling = {ORIGINAL_LENGTH: context_length, **scaling}
    if scaling.get("factor") is None:
        scaling["factor"] = context_length / scaling[ORIGINAL_LENGTH]
    scale, _ = _SCALINGS[scaling["rope_type"]]
    return scale(frequencies, {**scaling, "rope_theta": theta})


def check_scaling(scaling: Scaling, width: int, path: Path) -> None:
    kind = scaling["rope_type"]
    if kind not in _SCALINGS:
        raise UserError(
            f"{path} asks for RoPE scaling of type {kind!r}. Choose a model with none, or with {', '.join(_SCALINGS)}."
        )
    factor = scaling.get("factor")
    if factor is not None and not (isinstance(factor, int | float) and factor > 0):
        raise UserError(f"{path}: the factor of RoPE scaling must be a number above 0, not {factor!r}. Correct it.")
    _, needed_keys = _SCALINGS[kind]
    for key in needed_keys:
        if scaling.get(key) is None:
            raise UserError(f"{path}: RoPE scaling of type {kind!r} needs {key}. Restore the file from its source.")
        if kind == "longrope" and np.shape(scaling[key]) != (width // 2,):
            raise UserError(f"{path}: {key} must list {width // 2} numbers. Restore the file from its source.")


def _linear(frequencies: np.ndarray, scaling: Scaling) -> Rope:
    return Rope(frequencies / scaling["factor"])


def _dynamic(frequencies: np.ndarray, scaling: Scaling) -> Rope:
    """It changes only rows that are longer than max_position_embeddings, and no row may be."""
    return Rope(frequencies)


def _slowed(frequencies: np.ndarray, share: np.ndarray, factor: float) -> np.ndarray:
    """Each frequency, moved by its `share` of the way to itself / `factor`."""
    share = share.clip(0, 1)
    return frequencies * (1 - share) + frequencies / factor * share


def _llama3(frequencies: np.ndarray, scaling: Scaling) -> Rope:
    """Slows the pairs that turn only a few times within the original context."""
    turns = scaling[ORIGINAL_LENGTH] * frequencies / (2 * math.pi)
    few = scaling["low_freq_factor"]
    many = scaling["high_freq_factor"]
    return Rope(_slowed(frequencies, (many - turns) / (many - few), scaling["factor"]))


def _yarn(frequencies: np.ndarray, scaling: Scaling) -> Rope:
    """The same with a ramp over the pairs' numbers, and with larger scores (Peng et al., 2023)."""
    pairs = len(frequencies)
    factor = scaling["factor"]

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(scaling[ORIGINAL_LENGTH] / (2 * math.pi * times), scaling["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(scaling.get("beta_fast") or 32)
    last = pair_that_turns(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    share = (np.arange(pairs) - first) / (last - first or 0.001)

    magnitude = gain(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        magnitude = gain(scaling["mscale"]) / gain(scaling["mscale_all_dim"])
    return Rope(_slowed(frequencies, share, factor), scaling.get("attention_factor") or magnitude)


def _longrope(frequencies: np.ndarray, scaling: Scaling) -> Rope:
    """A factor for each pair, from one list for short rows and another for long ones (Ding et al., 2024)."""
    short_length = scaling[ORIGINAL_LENGTH]
    magnitude = math.sqrt(1 + math.log(max(scaling["factor"], 1), short_length))
    return Rope(
        frequencies / scaling["short_factor"],
        scaling.get("attention_factor") or magnitude,
        long_frequencies=frequencies / scaling["long_factor"],
        short_length=short_length,
    )


# Each type of scaling, with the keys that it cannot do without.
_SCALINGS: dict[str, tuple[Callable[[np.ndarray, Scaling], Rope], tuple[str, ...]]] = {
    "linear": (_linear, ("factor",)),
    "dynamic": (_dynamic, ("factor",)),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH)),
    "yarn": (_yarn, ()),
    "longrope": (_longrope, ("short_factor", "long_factor")),
}
