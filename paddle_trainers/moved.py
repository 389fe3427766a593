"""Keeps the import paths of earlier releases working, for modules that have moved since."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "paddle_trainers.adapters.files": "paddle_trainers.checkpoint.adapters.files",
    "paddle_trainers.models.loading": "paddle_trainers.checkpoint.loading",
    "paddle_trainers.models.task_models": "paddle_trainers.runners.task_model",
}


class MovedModules(MetaPathFinder, Loader):
    """Importing an old path gives the very module that has taken its place."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
