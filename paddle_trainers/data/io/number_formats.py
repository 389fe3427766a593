"""A number as a spreadsheet shows it, from the cell's format code, such as `"$"#,##0.00` or `0%`."""

import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

_DIGITS = ("0", "#", "?")
_EMPTY_PLACE = {"0": "0", "#": "", "?": ""}  # Excel pads a ? with a space, which only lines cells up.
_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|e[+-]|.', re.IGNORECASE | re.DOTALL)
_CURRENCY = re.compile(r"\[\$([^-\]]*)")
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "<>": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_FRACTION = re.compile(r"(?:(?P<whole>[#0?,]+) +)?[#0?]+/(?:(?P<fixed>[1-9]\d{0,8})|(?P<places>[#0?]{1,9}))")
_LONGEST_CODE = 255  # as in Excel
_EXACT = Context(prec=1500, rounding=ROUND_HALF_UP)  # room for any float under any code


class _Section(NamedTuple):
    """One of a code's parts between semicolons."""

    tokens: list[str]
    condition: re.Match[str] | None


def number_text(value: float, code: str) -> str:
    """With `.` and `,` as an English Excel has them, and without the spaces that line cells up."""
    sections = _sections(code[:_LONGEST_CODE])
    section, has_own_sign = _choose_section(sections, value)
    # Excel keeps 15 digits, so to it 2.675 is half way, and is rounded up.
    size = Decimal(f"{abs(value):.15g}")
    text = _section_text(size, section.tokens) if section.tokens else ""
    if not text:  # A format that hides the value does not remove it.
        return _general(value)
    shows_zero = not re.search("[1-9]", text)
    return text if value >= 0 or has_own_sign or shows_zero else f"-{text}"


def literal_text(token: str) -> str:
    """What a token that is no placeholder shows. Colours, conditions and padding show nothing."""
    if token.startswith('"'):
        return token[1:-1]
    if token.startswith("\\"):
        return token[1:]
    currency = _CURRENCY.match(token)
    if currency:
        return currency[1]
    return "" if token.startswith(("[", "_", "*")) else token


def _general(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.15g}"


@lru_cache(maxsize=256)
def _sections(code: str) -> list[_Section]:
    parts: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            parts.append([])
        else:
            parts[-1].append(token)
    for_numbers = [tokens for tokens in parts[:3] if "@" not in tokens] or [[]]
    return [_Section(tokens, next(filter(None, map(_CONDITION.match, tokens)), None)) for tokens in for_numbers]


def _choose_section(sections: list[_Section], value: float) -> tuple[_Section, bool]:
    """The section, and whether it marks a negative number by itself."""
    if any(section.condition for section in sections):
        for section in sections:
            condition = section.condition
            if condition is None:
                return section, False
            if _COMPARISONS[condition[1]](value, float(condition[2])):
                return section, condition[1].startswith("<") and float(condition[2]) <= 0
        return _Section([], None), False
    if value < 0 and len(sections) > 1:
        tokens = sections[1].tokens
        is_only_coloured = not any(sign in literal_text(token) for token in tokens for sign in "-−(▲△▼")
        return sections[1], not is_only_coloured
    if value == 0 and len(sections) > 2:
        return sections[2], False
    return sections[0], False


def _section_text(size: Decimal, tokens: list[str]) -> str:
    size = size.scaleb(2 * tokens.count("%"))
    exponent_at = next((at for at, token in enumerate(tokens) if token.upper() in ("E+", "E-")), None)
    # One character for each token, in which a pattern finds the tokens' positions.
    outline = "".join(token if len(token) == 1 else " " if literal_text(token) == " " else "x" for token in tokens)
    fraction = _FRACTION.search(outline)
    if any(token.lower() == "general" for token in tokens):
        pieces = [f"{float(size):.15g}" if token.lower() == "general" else literal_text(token) for token in tokens]
    elif fraction:
        before = map(literal_text, tokens[: fraction.start()])
        after = map(literal_text, tokens[fraction.end() :])
        pieces = [*before, _fraction_text(size, fraction), *after]
    elif exponent_at is not None:
        pieces = [_scientific_text(size, tokens[:exponent_at], tokens[exponent_at], tokens[exponent_at + 1 :])]
    else:
        pieces = [_decimal_text(size, tokens)]
    return "".join(pieces).strip()


def _split_at_point(tokens: list[str]) -> tuple[list[str], list[str]]:
    point = tokens.index(".") if "." in tokens else len(tokens)
    return tokens[:point], tokens[point:]


def _places(tokens: list[str]) -> int:
    return sum(token in _DIGITS for token in tokens)


def _rounded(size: Decimal, decimals: int) -> Decimal:
    return size.quantize(Decimal(1).scaleb(-decimals), context=_EXACT)


def _decimal_text(size: Decimal, tokens: list[str]) -> str:
    """A comma between digits groups thousands, and each one after the last digit divides by a thousand."""
    positions = [at for at, token in enumerate(tokens) if token in _DIGITS]
    if not positions:
        return "".join(map(literal_text, tokens))
    first = positions[0]
    end = positions[-1] + 1
    while tokens[end : end + 1] == [","]:
        size = size.scaleb(-3)
        end += 1
    grouped = "," in tokens[first : positions[-1]]
    tokens = [token for at, token in enumerate(tokens) if token != "," or not first < at < end]
    whole_tokens, decimal_tokens = _split_at_point(tokens)
    whole, _, decimals = f"{_rounded(size, _places(decimal_tokens)):f}".partition(".")
    return _fill_from_right(whole, whole_tokens, grouped) + _fill_from_left(decimals, decimal_tokens)


def _fill_from_right(whole: str, tokens: list[str], grouped: bool) -> str:
    """The first placeholder takes all the digits that the others leave."""
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    padding = "".join(_EMPTY_PLACE[tokens[at]] for at in places[: max(len(places) - len(whole.lstrip("0")), 0)])
    digits = list(padding + whole.lstrip("0"))
    if grouped:
        for at in range(len(digits) - 4, -1, -3):
            digits[at] += ","
    pieces = [literal_text(token) for token in tokens]
    for at in reversed(places[1:]):
        pieces[at] = digits.pop() if digits else ""
    if not places:
        return "".join(pieces + digits)
    pieces[places[0]] = "".join(digits)
    return "".join(pieces)


def _fill_from_left(decimals: str, tokens: list[str]) -> str:
    digits = iter(decimals.rstrip("0"))
    return "".join(next(digits, _EMPTY_PLACE[token]) if token in _DIGITS else literal_text(token) for token in tokens)


def _scientific_text(size: Decimal, mantissa_tokens: list[str], marker: str, exponent_tokens: list[str]) -> str:
    """With several places before the point, as in `##0.0E+0`, the exponent is a multiple of their number."""
    whole_tokens, decimal_tokens = _split_at_point(mantissa_tokens)
    step = max(_places(whole_tokens), 1)
    exponent = size.adjusted() // step * step if size else 0
    if _rounded(size.scaleb(-exponent), _places(decimal_tokens)) >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else marker[1].strip("-")
    mantissa = _decimal_text(size.scaleb(-exponent), mantissa_tokens)
    return mantissa + marker[0] + sign + _fill_from_right(str(abs(exponent)), exponent_tokens, grouped=False)


def _fraction_text(size: Decimal, code: re.Match[str]) -> str:
    if code["fixed"]:
        denominator = int(code["fixed"])
        numerator = int(_rounded(size * denominator, 0))
    else:
        numerator, denominator = Fraction(size).limit_denominator(10 ** len(code["places"]) - 1).as_integer_ratio()
    if not code["whole"]:
        return f"{numerator}/{denominator}"
    whole, numerator = divmod(numerator, denominator)
    if not numerator:
        return str(whole)
    return f"{_decimal_text(Decimal(whole), list(code['whole']))} {numerator}/{denominator}".lstrip()
