"""A date, a time or a duration of a spreadsheet, with the parts that the cell's format code shows."""

import datetime
import re

from paddle_trainers.data.io.number_formats import literal_text

Moment = datetime.datetime | datetime.time | datetime.timedelta

_NOON = re.compile("am/pm|a/p|上午/下午", re.IGNORECASE)  # the words for before it and after it
_TOKEN = re.compile(
    rf'"[^"]*"|\[[^\]]*\]|[\\_*].|{_NOON.pattern}|y+|m+|d+|h+|s+|\.0{{1,3}}|.', re.IGNORECASE | re.DOTALL
)
_FIELD = re.compile(r"y+|m+|d+|h+|s+|\[(h+|m+|s+)\]")
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_DAY_ZERO = datetime.datetime(1899, 12, 30)
_LONGEST_CODE = 255  # as in Excel


def date_text(value: Moment, code: str) -> str:
    """A whole date is written as 2024-01-31, since how Excel shows one depends on the reader's country."""
    tokens = _TOKEN.findall(code[:_LONGEST_CODE].partition(";")[0])
    fields = [token.lower() for token in tokens if _FIELD.fullmatch(token.lower())]
    units = {field.strip("[]")[0] for field in fields}
    moment = _as_datetime(value)
    if units >= {"y", "d"} or not units:
        shows_time = ("h" in units or not units) and moment.time() != datetime.time()
        return str(moment if shows_time else moment.date()) if isinstance(value, datetime.datetime) else str(value)

    decimals = max((len(token) - 1 for token in tokens if token.startswith(".0")), default=0)
    moment += datetime.timedelta(seconds=10**-decimals / 2)  # so that cutting off the rest rounds it
    has_noon = any(map(_NOON.fullmatch, tokens))
    texts = (_field_text(moment, fields, at, has_noon) for at in range(len(fields)))
    pieces = []
    for token in tokens:
        if _FIELD.fullmatch(token.lower()):
            pieces.append(next(texts))
        elif _NOON.fullmatch(token):
            pieces.append(_half_of_day(token, moment))
        elif token.startswith(".0"):
            pieces.append(f".{moment:%f}"[: len(token)])
        else:
            pieces.append(literal_text(token))
    return "".join(pieces).strip()


def _as_datetime(value: Moment) -> datetime.datetime:
    if isinstance(value, datetime.timedelta):
        return _DAY_ZERO + value
    if isinstance(value, datetime.time):
        return datetime.datetime.combine(_DAY_ZERO, value)
    return value


def _half_of_day(token: str, moment: datetime.datetime) -> str:
    """Excel keeps the case of a/p, and not that of am/pm."""
    morning, afternoon = (token if token.lower() == "a/p" else token.upper()).split("/")
    return morning if moment.hour < 12 else afternoon


def _field_text(moment: datetime.datetime, fields: list[str], at: int, has_noon: bool) -> str:
    field = fields[at].strip("[]")
    unit = field[0]
    width = len(field)
    if fields[at].startswith("["):  # a duration's largest unit
        return f"{int((moment - _DAY_ZERO).total_seconds() / _SECONDS_IN[unit]):0{width}}"
    if unit == "y":
        return f"{moment:%Y}" if width > 2 else f"{moment:%y}"
    if unit in "md" and width > 2:
        name = f"{moment:%B}" if unit == "m" else f"{moment:%A}"
        return name[:3] if width == 3 else name
    follows_hours = at > 0 and "h" in fields[at - 1]
    precedes_seconds = at + 1 < len(fields) and "s" in fields[at + 1]
    numbers = {
        "m": moment.minute if follows_hours or precedes_seconds else moment.month,
        "d": moment.day,
        "h": (moment.hour - 1) % 12 + 1 if has_noon else moment.hour,
        "s": moment.second,
    }
    return f"{numbers[unit]:0{min(width, 2)}}"
