"""What each rank runs in test_sequence.py: `sequence_worker.py RUNS_AS_JSON`. All runs share one launch."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from paddle_trainers.console import is_first_rank
from paddle_trainers.trainers.base import BaseTrainer
from tests.runs import finetune


def keeping_gradients(settings):
    """Runs the command, and adds gradients.npz: what the optimizer was given at each step."""
    kept, before_update = {}, BaseTrainer.before_update

    def spy(trainer):
        for path, parameter in trainer.model.named_parameters():
            if parameter.grad is not None and parameter.grad.numpy().any():
                kept[f"{trainer.state.global_step} {path}"] = parameter.grad.numpy()
        before_update(trainer)

    with mock.patch.object(BaseTrainer, "before_update", spy):
        run = finetune(settings)
    if is_first_rank():
        np.savez(run / "gradients.npz", **kept)
    return run


if __name__ == "__main__":
    for settings in json.loads(Path(sys.argv[1]).read_text()):
        keeping_gradients(settings)
