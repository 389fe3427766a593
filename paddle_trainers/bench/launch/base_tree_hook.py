"""Installed as `sitecustomize` for the base of `bench ab --base-ref`. It uses only the standard library.

An editable install, a .pth file or PYTHONPATH can lead Python back to the candidate's checkout from any folder.
This sends every such import to the same file in the base's tree.
"""

from __future__ import annotations  # the job may run on an older Python than ours

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

CHECKOUT_VARIABLE = "PADDLE_TRAINERS_CHECKOUT"
TREE_VARIABLE = "PADDLE_TRAINERS_BASE_TREE"


class BaseTreeFinder:
    def __init__(self, checkout: Path, tree: Path) -> None:
        self.checkout = checkout
        self.tree = tree

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = self._ask_other_finders(name, path, target)
        if spec is None or not spec.has_location or not spec.origin:
            return spec
        found = Path(spec.origin).resolve()
        if not found.is_relative_to(self.checkout) or found.is_relative_to(self.tree):
            return spec
        base_file = self.tree / found.relative_to(self.checkout)
        if base_file.resolve() == found:  # not tracked, and so shared by both sides
            return spec

        # A module may have become a package between the two commits, or the reverse.
        is_package = spec.submodule_search_locations is not None
        folder = base_file.parent.parent if is_package else base_file.parent
        base_spec = PathFinder.find_spec(name, [str(folder)])
        if base_spec is not None:
            return base_spec
        if base_file.is_file():
            return spec_from_file_location(name, base_file)
        raise ModuleNotFoundError(f"No module named {name!r} in the base commit", name=name)

    def _ask_other_finders(self, name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        for finder in others:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                return spec
        return None


def _run_shadowed_sitecustomize() -> None:
    other_folders = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    spec = PathFinder.find_spec("sitecustomize", other_folders)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, BaseTreeFinder(Path(os.environ[CHECKOUT_VARIABLE]), Path(os.environ[TREE_VARIABLE])))
    _run_shadowed_sitecustomize()
