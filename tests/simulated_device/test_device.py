"""The simulated device itself, on which the other tests here rely."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import ml_dtypes
import numpy as np
import psutil
import pytest

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from tests.runs import ROOT
from tests.simulated_device.counters import Counts, counting

# isort: split
from paddle.nn.functional.flash_attention import flash_attn_unpadded


def half_product(a, b):
    with counting() as counts:
        x = paddle.to_tensor(a)
        product = (x.astype("bfloat16") @ paddle.to_tensor(b).astype("bfloat16")).astype("float32").numpy()
        paddle.device.synchronize()
    return product, counts


def test_it_rounds_to_half_precision_and_counts_its_work(gpu):
    a, b = np.random.default_rng(0).standard_normal((2, 4, 4), dtype=np.float32)
    ((product, counts),) = gpu.call(1, half_product, a, b)

    def rounded(x):
        return x.astype(ml_dtypes.bfloat16).astype(np.float32)

    np.testing.assert_array_equal(product, rounded(rounded(a) @ rounded(b)))
    assert counts == Counts(uploads=2, uploaded_bytes=128, reads=1, read_bytes=64, syncs=1, kernels=4)


def leave_a_fork():
    """As a rank leaves its loader's worker, which SIGTERM does not end."""
    started, tell = os.pipe()
    fork = os.fork()
    if fork == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(tell, b".")
        time.sleep(20)
        os._exit(0)
    os.read(started, 1)
    return fork


def test_a_fork_ends_with_its_rank(gpu):
    (fork,) = gpu.call(1, leave_a_fork)
    deadline = time.monotonic() + 10
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(fork).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def sum_of_ranks():
    from paddlenlp.transformers.llama import modeling_pp

    paddle.distributed.init_parallel_env()
    total = paddle.to_tensor([paddle.distributed.get_rank() + 1.0])
    paddle.distributed.all_reduce(total)
    return paddle.get_device(), modeling_pp.get_env_device(), float(total)


def test_each_rank_has_its_own_gpu(gpu):
    assert gpu.call(3, sum_of_ranks) == [(f"gpu:{rank}", "gpu", 6.0) for rank in range(3)]


def attend_in_float32():
    q = paddle.ones([3, 2, 8])
    offsets = paddle.to_tensor([0, 3], "int32")
    flash_attn_unpadded(q, q, q, offsets, offsets, 3, 3, 1.0)


def test_a_stand_in_refuses_what_the_real_kernel_would(gpu):
    with pytest.raises(AssertionError, match="flash attention takes float16 or bfloat16"):
        gpu.call(1, attend_in_float32)


def fused_ops(dtype):
    return kernels_for(dtype).fused


def test_the_cuda_ops_pass_their_probes(gpu):
    (fused,) = gpu.call(1, fused_ops, "bfloat16")
    assert {"add_rms_norm", "swiglu", "rotary", "attention"} <= set(fused)
    assert gpu.output == ""


def test_the_command_runs_ours_and_its_check_passes(gpu):
    command = [sys.executable, "-m", "tests.simulated_device", "2", "doctor", "--check"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Simulated GPU") == 1
    assert re.findall(r"^\| (\w+) .*\| ok ", done.stdout, re.MULTILINE) == ["float32", "bf16", "fp16"]


def test_the_jobs_that_bench_starts_are_on_the_device(gpu, job, tmp_path):
    del job["output_dir"]
    config = tmp_path / "job.json"
    config.write_text(json.dumps({**job, "max_steps": 7}, default=str))
    assert "notice:" not in gpu.command(1, "bench", "run", config, "--runs", 1, "--output", tmp_path / "bench")
    assert "Running the fast path on gpu:0" in (tmp_path / "bench" / "run-01" / "job.log").read_text()
