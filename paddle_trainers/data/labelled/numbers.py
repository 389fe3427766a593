"""Scores as people write them: 4.5, but also 4,5 or 13% or $1,200.50."""

import math
import unicodedata

import regex

from paddle_trainers.data.io.records import RowError, kind_of

_LARGEST = 1e18
_WRITTEN = regex.compile(
    r"(?P<sign>[-+(]?)\s*\p{Sc}?\s*(?P<late_sign>-?)"
    r"(?P<digits>\d(?:[\d.,' ]*\d)?)"
    r"\s*(?:\p{Sc}|(?P<percent>%))?(?P<close>\)?)"
)
# In both, a mark between groups of three digits differs from the one before the decimals.
_WITH_POINT = regex.compile(r"(\d+|[1-9]\d{0,2}([,' ]\d{3})+)(\.\d+)?")
_WITH_COMMA = regex.compile(r"(\d+|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?")
_LONGEST_TEXT = 60


def as_number(value: object, name: str) -> float:
    number = plain_number(value)
    if number is not None:
        return number
    if not isinstance(value, str):
        shown = str(value) if isinstance(value, float) else kind_of(value)
        raise RowError(f"field {name!r} must be a finite number, not {shown}")
    found = readings(value)
    if len(found) > 1:
        raise RowError(f"field {name!r} is {value!r}, which may be {found[0]:g} or {found[1]:g}; write one of those")
    if not found:
        raise RowError(f"field {name!r} must be a finite number, not {value[:_LONGEST_TEXT]!r}")
    return found[0]


def plain_number(value: object) -> float | None:
    """What Python reads as a finite number."""
    try:
        number = float(value)  # type: ignore[arg-type]  # whatever float refuses is no number
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    return number if abs(number) < _LARGEST else None


def readings(text: str) -> list[float]:
    """The numbers that a text with a decimal comma, groups, a percent or a currency sign may be: two for 1,250."""
    normal = unicodedata.normalize("NFKC", text).replace("−", "-").strip()
    written = _WRITTEN.fullmatch(normal) if len(normal) <= _LONGEST_TEXT else None
    if written is None or (written["sign"] == "(") != bool(written["close"]):
        return []
    digits = written["digits"]
    spellings = []
    if _WITH_POINT.fullmatch(digits):
        spellings.append(regex.sub("[,' ]", "", digits))
    if _WITH_COMMA.fullmatch(digits) and not (spellings and "," not in digits):
        spellings.append(regex.sub("[.' ]", "", digits).replace(",", "."))
    sign = "-" if written["sign"] in ("-", "(") or written["late_sign"] else ""
    exponent = "e-2" if written["percent"] else ""
    numbers = [float(f"{sign}{spelling}{exponent}") for spelling in spellings]
    return [number for number in numbers if abs(number) < _LARGEST]
