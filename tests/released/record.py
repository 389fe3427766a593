"""Records what a release offers: python -m tests.released.record, at that release's commit. Never record one again."""

import dataclasses
import inspect
import json
import os
import tempfile
from importlib import import_module

from tests.released.support import COMMANDS, CPU_CONFIGS, PACKAGES, RELEASE, flags_of, parameters, run_config

# Shown in the docs, though no package exports them.
DOCUMENTED = {"paddle_trainers.federated.model": ["ATCModel"], "paddle_trainers.federated.vocabulary": ["Vocabulary"]}
METHODS = {
    "ATCTrainer": ["train_round"],
    "AverageStatistical": ["record", "reset", "get_average", "get_average_per_sec", "get_total_cnt", "get_total_time"],
    "TextScores": ["add", "result"],
    "UploaderCallback": ["check", "upload_results"],
    "Vocabulary": ["of"],
}


def describe(package, name):
    value = getattr(import_module(package), name)
    entry = {"package": package, "module": value.__module__, "parameters": [], "methods": {}}
    if name != "UserError":
        entry["parameters"] = parameters(value.__init__ if inspect.isclass(value) else value)
    if dataclasses.is_dataclass(value) and name == "FinetuneArguments":
        # Only PaddleNLP's own fields are within reach of a call by position.
        own = [field.name for field in dataclasses.fields(value.__mro__[-2])]
        entry["parameters"] = [[key, kind if key in own else "KEYWORD_ONLY", x] for key, kind, x in entry["parameters"]]
    for method in METHODS.get(name, []):
        entry["methods"][method] = parameters(getattr(value, method))
    return entry


def write(name, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items()]
    (RELEASE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    names = {package: import_module(package).__all__ for package in PACKAGES} | DOCUMENTED
    write("names.json", {name: describe(package, name) for package in names for name in names[package]})
    write("flags.json", {command: flags_of(command) for command in COMMANDS})
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write("runs.json", {name: run_config(name) for name in CPU_CONFIGS})
