"""Wrote format_2/, which later releases must still open: python -m tests.adapters.record_format_2"""

import json
import tempfile
from pathlib import Path

from paddle_trainers import add_adapter, load_model, save_adapter, set_active_adapters
from paddle_trainers.checkpoint.adapters.lora_folder import CONFIG_FILE, WEIGHTS_FILE
from tests import tiny
from tests.adapters.support import randomise
from tests.references import lora_cases

FOLDER = Path(__file__).with_name("format_2")
LORA_RUNS = {"dora": "dora and patterns", "rows": "new tokens"}  # cases of lora_cases.TO_PEFT


def with_named_dora(base):
    model = add_adapter(load_model(base), "a", "lora", rank=2, use_dora=True, rank_pattern={"v_proj": 3})
    model.base_name = "tiny"
    return set_active_adapters(randomise(model), "a")


def keep_adapter(run, folder):
    folder.mkdir()
    config = json.loads((run / CONFIG_FILE).read_text())
    (folder / CONFIG_FILE).write_text(json.dumps(config | {"base_model_name_or_path": "base"}, indent=2) + "\n")
    (folder / WEIGHTS_FILE).write_bytes((run / WEIGHTS_FILE).read_bytes())


if __name__ == "__main__":
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        save_adapter(with_named_dora(tiny.write_model(scratch)), FOLDER / "named", "a")
        for name, case in LORA_RUNS.items():
            keep_adapter(lora_cases.train(case, Path(scratch, name)), FOLDER / name)
