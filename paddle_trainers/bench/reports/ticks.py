"""Where the ticks of a chart's axis go, and their labels."""

import math

_MAX_INTERVALS = 5
_ROUNDING_ERROR = 1e-9


def linear_ticks(low: float, high: float) -> list[float]:
    """Round numbers, evenly spaced, from at most `low` to at least `high`."""
    if high - low <= 1e-4 * abs(high):
        low, high = _widen_flat_range(low, high)
    stride = _round_stride((high - low) / _MAX_INTERVALS)
    first = math.floor(low / stride + _ROUNDING_ERROR)
    last = math.ceil(high / stride - _ROUNDING_ERROR)
    return [float(f"{count * stride:.12g}") for count in range(first, last + 1)]


def logarithmic_ticks(low: float, high: float) -> list[float]:
    """Powers of ten, from at most `low` to at least `high`."""
    first = math.floor(math.log10(low))
    last = math.ceil(math.log10(high))
    stride = math.ceil((last - first) / _MAX_INTERVALS)
    return [10.0**power for power in range(first, last + stride, stride)]


def tick_label(value: float) -> str:
    """A few characters: 0.5, 20k, 3M or 1e-5."""
    size = abs(value)
    if size == 0 or 1e-3 <= size < 1e4:
        return f"{value:g}"
    if 1e4 <= size < 1e6:
        return f"{value / 1e3:g}k"
    if 1e6 <= size < 1e9:
        return f"{value / 1e6:g}M"
    digits, _, power = f"{value:.3e}".partition("e")
    return f"{float(digits):g}e{int(power)}"


def _widen_flat_range(low: float, high: float) -> tuple[float, float]:
    if high == 0:
        return 0, 1
    return low - abs(low) / 10, high + abs(high) / 10


def _round_stride(at_least: float) -> float:
    """1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10(at_least))
    for factor in (1, 2, 5):
        if unit * factor >= at_least * (1 - _ROUNDING_ERROR):
            return unit * factor
    return unit * 10
