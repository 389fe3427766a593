"""Wrote format_1/, which later releases must still open: python -m tests.adapters.record_format_1"""

import tempfile
from pathlib import Path

from paddle_trainers import Fuse, add_adapter, add_fusion, add_head, load_model, save_adapter, set_active_adapters
from tests import tiny_tasks
from tests.adapters.support import randomise

FOLDER = Path(__file__).with_name("format_1")


def build(base):
    model = add_adapter(add_adapter(load_model(base), "a"), "b", reduction_factor={0: 8}, leave_out=[1])
    add_head(add_fusion(model, Fuse("a", "b", name="mix")), "single_label", "xyz", name="mix")
    model.base_name = "tiny"
    return set_active_adapters(randomise(model), "mix")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save_adapter(build(tiny_tasks.write_encoder(scratch)), FOLDER, "mix")
