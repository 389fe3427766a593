"""A federation on the device, in bf16."""

import pytest

from paddle_trainers import federate
from tests.federated.support import write_clients, write_model
from tests.runs import json_lines


def losses(output_dir, **keys):
    federate(output_dir=output_dir, **keys)
    events = json_lines(output_dir / "metrics.jsonl")
    return [event[name] for event in events for name in ("loss", "contrastive_loss", "eval_loss") if name in event]


def test_atc_in_bf16_follows_float32_on_a_cpu(gpu, tmp_path):
    keys = {
        "model_name_or_path": write_model(tmp_path / "bert", layers=1, dropout=0.0),
        "clients": write_clients(tmp_path),
        **dict.fromkeys(("assign_rounds", "assign_steps", "local_steps", "threads"), 1),
        **dict.fromkeys(("rounds", "eval_rounds", "neighbours"), 2),
    }
    wanted = losses(tmp_path / "cpu", **keys)
    (found,) = gpu.call(1, losses, tmp_path / "gpu", bf16=True, **keys)
    assert len(wanted) == 15
    assert found == pytest.approx(wanted, rel=0.03)
    assert found != pytest.approx(wanted, rel=1e-4)
