"""Wrote format_1/: python -m tests.porting.record_format_1 NAME.

`prefix` is a result. `whole_model` is a checkpoint, from commit b0399e0, which saved a prefix with its whole model.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from paddle_trainers import load_model
from tests import tiny
from tests.porting.support import logits, with_prefix
from tests.trainers.support import make_trainer

SAMPLES = Path(__file__).resolve().parent / "format_1"
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


def prefix_trainer(output_dir, **arguments):
    """Of the model in base/, which this writes."""
    model = with_prefix(load_model(tiny.write_model("base", **SIZES)))
    model.model.base_name = "base"
    rows = tiny.token_rows([3, 5])
    trainer, _ = make_trainer(model, output_dir, rows, max_steps=2, learning_rate=0.1, **arguments)
    return trainer


if __name__ == "__main__":
    name = sys.argv[1]
    os.chdir(tempfile.mkdtemp())
    trainer = prefix_trainer("run", save_strategy="steps", save_steps=1, logging_dir="run/logs")
    trainer.train()
    trainer.save_model("result")
    shutil.copytree("result" if name == "prefix" else "run/checkpoint-1", SAMPLES / name)
    (SAMPLES / f"{name}_logits.json").write_text(json.dumps(logits(trainer.model)[-1, :16].tolist()))
