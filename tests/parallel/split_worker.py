"""Run on two ranks by test_model_parallel.py: saves the part of a model that each rank gets in each mode."""

import sys
from pathlib import Path
from unittest import mock

from safetensors.numpy import save_file

from paddle_trainers.cli.finetune import parse
from paddle_trainers.framework import paddle
from paddle_trainers.jobs.model import build_model
from paddle_trainers.trainers import inherited

if __name__ == "__main__":
    paddle.distributed.ParallelEnv.device_id = 0  # a pipeline asks for it, and a CPU has none
    for mode in ("tensor", "pipeline"):
        with mock.patch.object(inherited, "on_cpu", lambda: False):
            args = parse([*sys.argv[1:], f"--{mode}_parallel_degree", "2"])
        arrays = {name: tensor.numpy() for name, tensor in build_model(args).state_dict().items()}
        Path(args.output_dir).mkdir(exist_ok=True)
        save_file(arrays, f"{args.output_dir}/{mode}-{args.process_index}.safetensors")
