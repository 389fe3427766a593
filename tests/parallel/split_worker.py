"""Run on two ranks by test_model_parallel.py: saves the part of a model that each rank gets in one mode."""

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
    with mock.patch.object(inherited, "on_cpu", lambda: False):
        args = parse(sys.argv[1:])
    mode = "tensor" if args.tensor_parallel_degree > 1 else "pipeline"
    arrays = {name: tensor.numpy() for name, tensor in build_model(args).state_dict().items()}
    Path(args.output_dir).mkdir(exist_ok=True)
    save_file(arrays, f"{args.output_dir}/{mode}-{args.process_index}.safetensors")
    paddle.distributed.barrier()  # the first rank hosts the store, and must not leave before the other
