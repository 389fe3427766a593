"""A GPU for machines without one: a Paddle plug-in device that runs the CPU's kernels. docs/gpus.md says what it shows.

    python -m tests.simulated_device RANKS COMMAND ...      # COMMAND is any of paddle-trainers

Tests take the `gpu` fixture, which is a `SimulatedGpu` of client.py.

| File | Job |
|---|---|
| runtime.cc, collectives.cc | eight devices in host memory, and their messages |
| kernels.cc, host_call.h | the CPU's kernels on the device, in half precision too |
| counters.h, counters.py | how many copies, syncs, kernels and collectives there were |
| cuda_ops.py | stand-ins for the operations that only CUDA has |
| disguise.py | makes Paddle and PaddleNLP treat the device as they treat a GPU |
| children/sitecustomize.py | does so in the processes that a command starts |
| build.py, ranks.py, client.py | compiling, starting ranks, and doing so from a test |
"""

import argparse
import os
import sys

from paddle_trainers.cli.main import main as paddle_trainers
from paddle_trainers.kernels.build import BuildError
from tests.simulated_device.ranks import load_paddle, run_ranks, send_output_to


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.simulated_device", description="Run on simulated GPUs.")
    parser.add_argument("ranks", type=int, choices=range(1, 9))
    parser.add_argument("command", nargs=argparse.REMAINDER, help="any command of paddle-trainers, with its arguments")
    args = parser.parse_args()
    try:
        load_paddle()
    except BuildError as error:
        print(f"error: There is no simulated device here: {error}.", file=sys.stderr)
        return 2

    def work(rank: int) -> int:
        if rank:
            send_output_to(os.devnull, streams=(1,))
        return paddle_trainers(args.command)

    statuses = run_ranks(args.ranks, work)
    return max(statuses) or int(any(statuses))  # a rank that a signal ended has a negative one


if __name__ == "__main__":
    sys.exit(main())
