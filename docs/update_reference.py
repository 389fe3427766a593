"""Writes the generated parts of docs/reference/ from the keys' declarations, and from signatures and docstrings.

python docs/update_reference.py
"""

import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parent
PAGES = [DOCS / "reference/keys.md", DOCS / "reference/python.md"]
_GENERATED = re.compile(r"(<!-- generated: (?P<name>[\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def updated(page: str) -> str:
    """The page, with each part between `<!-- generated: NAME -->` and `<!-- end -->` written anew."""
    writers = {}
    for script in ("key_tables.py", "api_entries.py"):
        writers |= runpy.run_path(str(DOCS / "generators" / script))["PARTS"]
    return _GENERATED.sub(lambda match: f"{match[1]}\n{writers[match['name']]()}\n\n{match[3]}", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
