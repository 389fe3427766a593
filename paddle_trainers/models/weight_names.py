"""Translates the paths of layers between PaddleNLP and transformers. Imports no Paddle."""

import re
from collections.abc import Iterable, Mapping


class NameTable:
    """Pairs of a path in PaddleNLP and the same in transformers, with `*` for a layer's number.

    A pair holds for everything below its path too. The first that matches is used, and any other name stays as it is.

    >>> NameTable({"layers.*.linear1": "layer.*.fc1"}).to_torch("layers.3.linear1.bias")
    'layer.3.fc1.bias'
    """

    def __init__(self, pairs: Mapping[str, str]) -> None:
        self._to_torch = [(_pattern(paddle_path), torch_path) for paddle_path, torch_path in pairs.items()]
        self._to_paddle = [(_pattern(torch_path), paddle_path) for paddle_path, torch_path in pairs.items()]

    def to_torch(self, name: str) -> str:
        return _translate(name, self._to_torch)

    def to_paddle(self, name: str) -> str:
        return _translate(name, self._to_paddle)


def _pattern(path: str) -> re.Pattern[str]:
    numbered = re.escape(path).replace(r"\*", r"(\d+)")
    return re.compile(rf"{numbered}(?=\.|$)")


def _translate(name: str, rules: Iterable[tuple[re.Pattern[str], str]]) -> str:
    for pattern, replacement in rules:
        match = pattern.match(name)
        if match:
            path = replacement.replace("*", "{}").format(*match.groups())
            return path + name[match.end() :]
    return name
