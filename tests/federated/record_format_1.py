"""Wrote format_1/: a run stopped in its last round, and the scores of the same run unbroken.

python -m tests.federated.record_format_1
"""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from tests.federated import support
from tests.runs import results


def stop(name, request, reply):
    if support.at(request, "prepare", "tune", 2):
        raise KeyboardInterrupt


if __name__ == "__main__":
    folder = Path(__file__).parent / "format_1"
    folder.mkdir()
    os.chdir(folder)
    settings = {
        "model_name_or_path": str(support.write_model(Path("model"), width=4, layers=1)),
        "clients": support.write_clients(Path("data"), {"paint": "classification", "writer": "seq2seq"}),
        "assign_rounds": 1,
        "assign_steps": 2,
        "rounds": 2,
        "local_steps": 2,
        "num_contrast": 4,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.05,
        "threads": 1,
    }
    unbroken = support.federate(settings, output_dir="unbroken").output
    Path("scores.json").write_text(json.dumps(results(unbroken)["clients"]))
    with suppress(KeyboardInterrupt):
        support.federate(settings, stop, output_dir="run")
    for pattern in (
        "unbroken*",
        "run/report.html",
        "**/.lock",
        "run/clients/*/assign",
        "run/clients/*/tune/checkpoint-0",
    ):
        for path in list(Path().glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
