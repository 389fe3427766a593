"""The runs that the tests of the GPU modes compare. One launch takes a list of them, since starting ranks is slow."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_trainers.checkpoint import manifest
from paddle_trainers.models.weights import read_weights, weight_files
from paddle_trainers.trainers import selection
from tests import tiny
from tests.faults import stop_at
from tests.runs import ROOT, curve, finetune, results

BF16 = {"bf16": True, "fp16": False, "fp16_opt_level": "O2"}
FP16 = {"bf16": False, "fp16": True, "fp16_opt_level": "O2", "scale_loss": 256}
FLOAT32 = {"bf16": False, "fp16": False}
GLOBAL_BATCH = 4  # of 11 rows, so an epoch's last step leaves a micro-batch empty


def write_llama(folder, **changes):
    """With heads that flash attention takes."""
    return tiny.write_model(folder, **{"hidden_size": 32, "intermediate_size": 48, **changes})


def shipped(name, model, data, **changes):
    """A config of llm/config, made small."""
    settings = json.loads((ROOT / "llm" / "config" / f"{name}.json").read_text())
    small = {"learning_rate": 3e-3, "warmup_steps": 1, "weight_decay": 0.5, "num_train_epochs": 2, "tgt_length": 4}
    same = {"prompt_template": "{src}\n", "src_length": 64, "max_length": 128, "per_device_eval_batch_size": 2}
    paths = {"model_name_or_path": model, "dataset_name_or_path": data}
    return {**settings, **small, **same, **paths, "report_to": "none", "save_total_limit": 2, **changes}


def with_batch(settings, data_ranks):
    return {**settings, "per_device_train_batch_size": 1, "gradient_accumulation_steps": GLOBAL_BATCH // data_ranks}


def run_all(runs, root):
    """In a rank. `stop_at` interrupts a run at that step and resumes it. `best_step` is where it scores best."""
    for name, settings in runs.items():
        settings = {**settings, "output_dir": Path(root) / name}
        stop = settings.pop("stop_at", None)
        best_step = settings.pop("best_step", None)
        status = settings.pop("status", 0)
        with mock.patch.object(selection, "improvement", _best_at(best_step) if best_step else selection.improvement):
            if stop:
                stop_at(stop, settings)
            finetune(settings, status)


def _best_at(step):
    """The first evaluation is that of `step`, and no later one counts as better."""
    return lambda args, metrics, best: metrics["eval_loss"] if best is None else None


def all_weights(folder):
    return {name: array.astype(np.float32) for name, array in read_weights(weight_files(folder))}


def exported_weights(folder):
    return {name: array for path in folder.glob("*.safetensors") for name, array in load_file(str(path)).items()}


def assert_follows(run, control, tolerance):
    """The same steps, with the same losses, gradient norms and scores."""
    assert curve(run, "loss", "step", "learning_rate") == pytest.approx(
        curve(control, "loss", "step", "learning_rate"), rel=tolerance
    )
    assert curve(run, "grad_norm") == pytest.approx(curve(control, "grad_norm"), rel=10 * tolerance)
    assert curve(run, "eval_loss", "step") == pytest.approx(curve(control, "eval_loss", "step"), rel=tolerance)
    assert results(run)["train_loss"] == pytest.approx(results(control)["train_loss"], rel=tolerance)
    assert manifest.verify(run)["kind"] == "result"


def assert_same_weights(run, control, tolerance=0.0):
    found, wanted = all_weights(run), all_weights(control)
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], rtol=0, atol=tolerance, err_msg=name)
