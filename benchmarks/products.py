"""The rate of the products with a weight, for each way to store it, and that of the oneDNN in Paddle's wheel.

python benchmarks/products.py [--rows 480] [--threads 2] [--shape 2048 8192]

The weights take turns, so that each comes from main memory as in a model. For a few rows, see the GB/s of the weights.
oneDNN gets its factors already in bfloat16, while our time includes rounding them.
"""

import argparse
import ctypes
import os
import time
from functools import partial
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, nargs="+", default=[480])
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--shape", type=int, nargs=2, default=[576, 1536], metavar=("IN", "OUT"))
parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
ARGS = parser.parse_args()
INPUTS, OUTPUTS = ARGS.shape
COPIES = max(2, 2**27 // (INPUTS * OUTPUTS))
os.environ["OMP_NUM_THREADS"] = str(ARGS.threads)

from paddle_trainers.framework import paddle  # noqa: E402
from paddle_trainers.kernels import cpu  # noqa: E402
from paddle_trainers.kernels.projection import Projection  # noqa: E402
from paddle_trainers.kernels.quantized import Int8Projection, NF4Projection  # noqa: E402
from paddle_trainers.parallel import process  # noqa: E402


def projections_by_format():
    random = np.random.default_rng(0)
    values = paddle.to_tensor(random.standard_normal((INPUTS, OUTPUTS), "float32"))
    halves = values.astype("bfloat16")
    codes = paddle.to_tensor(random.integers(256, size=INPUTS * OUTPUTS // 2, dtype="uint8"))
    whole = paddle.to_tensor(random.integers(-127, 127, (OUTPUTS, INPUTS), dtype="int8"))
    return {
        "float32": lambda: Projection(values.clone()),
        "bf16": lambda: Projection(halves.clone()),
        "bf16 [out, in]": lambda: Projection(halves.reshape([OUTPUTS, INPUTS]).clone(), transposed=True),
        "int8": lambda: Int8Projection(whole.clone(), scales=paddle.ones([OUTPUTS])),
        "nf4": lambda: NF4Projection(codes.clone(), shape=(OUTPUTS, INPUTS), scales=paddle.ones([codes.size // 32])),
    }


def median_seconds(run, projections):
    seconds = []
    while sum(seconds) < ARGS.seconds or len(seconds) < 3:
        projection = projections[len(seconds) % len(projections)]
        start = time.perf_counter()
        run([projection])
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def onednn(x):
    gemm = ctypes.CDLL(str(Path(paddle.__file__).parent / "libs/libdnnl.so.3")).dnnl_gemm_bf16bf16f32
    size = ctypes.c_int64
    matrix = [ctypes.c_void_p, size]
    gemm.argtypes = [*[ctypes.c_char] * 2, *[size] * 3, ctypes.c_float, *matrix, *matrix, ctypes.c_float, *matrix]
    halves = x.astype("bfloat16")
    y = paddle.empty([x.shape[0], OUTPUTS])

    def run(projections):
        weight = projections[0].weight
        factors = (halves.data_ptr(), INPUTS, weight.data_ptr(), weight.shape[1])
        layout = b"T" if projections[0].transposed else b"N"
        if gemm(b"N", layout, x.shape[0], OUTPUTS, INPUTS, 1, *factors, 0, y.data_ptr(), OUTPUTS):
            raise NotImplementedError

    return run


@paddle.no_grad()
def main():
    process.use_threads(ARGS.threads)
    print("| Rows | Weight | Product | GFLOP/s | GB/s |\n|---|---|---|---|---|")
    for name, make in projections_by_format().items():
        projections = [make() for _ in range(COPIES)]
        weight = projections[0].weight
        for rows in ARGS.rows:
            x = paddle.randn([rows, INPUTS])
            products = {"float32": partial(cpu.linear, x), "bf16": partial(cpu.linear, x, bf16=True)}
            if weight.dtype == paddle.bfloat16:
                products["oneDNN's bf16"] = onednn(x)
            for product, run in products.items():
                time.sleep(0.25 if product.startswith("oneDNN") else 0)  # until our threads have stopped spinning
                try:
                    seconds = median_seconds(run, projections)
                except NotImplementedError:
                    print(f"| {rows} | {name} | {product} | none for this processor | |")
                    continue
                gigaflops = 2 * rows * INPUTS * OUTPUTS / seconds / 1e9
                gigabytes = weight.size * weight.element_size() / seconds / 1e9
                print(f"| {rows} | {name} | {product} | {gigaflops:.0f} | {gigabytes:.1f} |")


if __name__ == "__main__":
    main()
