"""The manual's pages, and the examples on them."""

import re
from typing import NamedTuple

from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(
    r"^(?:<!-- (?P<mark>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<text>.*?)^```$", re.DOTALL | re.MULTILINE
)


class Block(NamedTuple):
    mark: str  # `not run: REASON`, `file: NAME`, or nothing
    language: str
    text: str

    @property
    def is_run(self):
        return self.language in ("sh", "python") and not self.mark


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return [Block(match["mark"] or "", match["language"], match["text"]) for match in _BLOCK.finditer(page.read_text())]


def prose(page):
    return _BLOCK.sub("", page.read_text())
