"""Made format_1/, which every later release must read. Do not remake it: a new format gets a folder of its own.

python -m tests.checkpoint.record_format_1 NEW_FOLDER
"""

import json
import os
import shutil
import sys
from pathlib import Path

from paddle_trainers.checkpoint.manifest import describe_file
from tests import tiny
from tests.runs import finetune, results

JOB = {
    **{"model_name_or_path": "model", "dataset_name_or_path": "data", "logging_dir": "logs", "report_to": "none"},
    **{"do_train": True, "do_eval": True, "max_steps": 5, "per_device_train_batch_size": 4, "learning_rate": 0.01},
    **{"logging_steps": 1, "save_steps": 2, "threads": 1},
}


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content, indent=2) + "\n")


def record():
    tiny.write_model("model", hidden_size=8, intermediate_size=12, num_hidden_layers=1)
    tiny.write_data("data")
    full, lora = finetune(JOB, output_dir="unbroken"), finetune(JOB, output_dir="lora", lora=True, save_strategy="no")
    expected = {"full": results(full)["eval_loss"], "lora": results(lora)["eval_loss"]}
    Path("eval_loss.json").write_text(json.dumps(expected) + "\n")
    shutil.copytree(full / "checkpoint-2", "full/checkpoint-2")
    shutil.copy(full / "metrics.jsonl", "full")
    shutil.rmtree(full)
    for name in ("benchmark.json", "report.html", "all_results.json", "metrics.jsonl", ".lock"):
        (lora / name).unlink(missing_ok=True)
    # A run names its base by an absolute path.
    edit(lora / "lora_config.json", lambda config: config.update(base_model_name_or_path="model"))
    described = {"lora_config.json": describe_file(lora / "lora_config.json")}
    edit(lora / "manifest.json", lambda manifest: manifest["files"].update(described))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    record()
