"""Installed as `sitecustomize` for the base of `bench ab --base-ref`. It uses only the standard library.

An editable install, a .pth file or PYTHONPATH can lead Python back to the candidate's checkout from any folder.
This sends every such import to the same file in the base's tree.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any


class BaseTreeFinder:
    def __init__(self, checkout: Path, tree: Path) -> None:
        self.checkout, self.tree = checkout, tree

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not spec.has_location or not spec.origin:
            return spec
        found = Path(spec.origin).resolve()
        if not found.is_relative_to(self.checkout) or found.is_relative_to(self.tree):
            return spec
        twin = self.tree / found.relative_to(self.checkout)
        if twin.resolve() == found:  # not tracked, and so shared by both sides
            return spec
        # A module may have become a package between the two commits, or the reverse.
        folder = twin.parent if spec.submodule_search_locations is None else twin.parent.parent
        if moved := importlib.machinery.PathFinder.find_spec(name, [str(folder)]):
            return moved
        if twin.is_file():
            return importlib.util.spec_from_file_location(name, twin)
        raise ModuleNotFoundError(f"No module named {name!r} in the base commit", name=name)


def install() -> None:
    checkout, tree = (Path(os.environ[f"PADDLE_TRAINERS_{name}"]) for name in ("CHECKOUT", "BASE_TREE"))
    sys.meta_path.insert(0, BaseTreeFinder(checkout, tree))
    elsewhere = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if shadowed and shadowed.loader:
        shadowed.loader.exec_module(importlib.util.module_from_spec(shadowed))


if __name__ == "sitecustomize":
    install()
