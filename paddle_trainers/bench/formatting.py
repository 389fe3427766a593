"""How verdicts, tables and pages write a number."""

from collections.abc import Sequence


def format_number(value: float) -> str:
    """Four significant digits, or every digit of a larger whole part."""
    if 999.95 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def format_percent(fraction: float) -> str:
    """Its size, with no sign, and with a decimal only below 10%."""
    size = abs(fraction)
    return f"{size:.1%}" if size < 0.0995 else f"{size:.0%}"


def format_factor(ratio: float) -> str:
    return f"{ratio:.1f}" if ratio < 9.95 else f"{ratio:,.0f}"


def format_change(ratio: float) -> str:
    """A new value over an old one, as +4.2%, -38% or 6.6x."""
    if ratio >= 2:
        return f"{format_factor(ratio)}x"
    size = format_percent(ratio - 1)
    if size == "0.0%":
        return "same"
    return f"+{size}" if ratio > 1 else f"-{size}"


def join_words(parts: Sequence[str]) -> str:
    """As "a, b and c"."""
    if len(parts) < 2:
        return "".join(parts)
    return f"{', '.join(parts[:-1])} and {parts[-1]}"
