"""The limit: only the timed steps' products with the model's weights, by the faster of Paddle's product and ours."""

import time

from protocol import SPEC, finish

from paddle_trainers import load_model
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.native import matrix, multiply, new_matrix
from paddle_trainers.parallel import process
from paddle_trainers.runners.fast_model import FastLanguageModel

process.use_threads(SPEC["threads"])
model = FastLanguageModel.of(load_model(SPEC["model"]))
block_projections = []
for block in model.decoder.spec.blocks:
    block_projections += [*block.attention.qkv, block.attention.output, *block.mlp.inputs, block.mlp.output]


def native_matmul(a, b, transpose_a, transpose_b):
    left = matrix(a, transpose_a)
    right = matrix(b, transpose_b)
    multiply(left, right, new_matrix(left.rows, right.columns))


@paddle.no_grad()
def step_seconds(matmul, rows):
    """Forward, the input's gradient, and the weight's if it is trained; the head on the supervised tokens alone."""
    tokens = sum(len(row["labels"]) for row in rows)
    supervised = sum(label != -100 for row in rows for label in row["labels"])
    work = [(projection, tokens) for projection in block_projections]
    work.append((model.head.projection, supervised))
    activations = {}
    for projection, count in work:
        for width in projection.weight.shape:
            activations[count, width] = paddle.ones([count, width])

    start = time.perf_counter()
    for projection, count in work:
        weight = projection.weight
        transposed = projection.transposed
        in_features, out_features = weight.shape[::-1] if transposed else weight.shape
        x = activations[count, in_features]
        grad_output = activations[count, out_features]
        matmul(x, weight, False, transposed)
        matmul(grad_output, weight, False, not transposed)
        if SPEC["lora"]:
            continue
        if transposed:
            matmul(grad_output, x, True, False)
        else:
            matmul(x, grad_output, True, False)
    return time.perf_counter() - start


steps = [SPEC["rows"][first : first + SPEC["batch"]] for first in range(0, len(SPEC["rows"]), SPEC["batch"])]
timed_steps = steps[SPEC["untimed"] :]
step_seconds(native_matmul, steps[0])  # warm-up
native_seconds = sum(step_seconds(native_matmul, rows) for rows in timed_steps)
paddle_seconds = sum(step_seconds(paddle.matmul, rows) for rows in timed_steps)
finish(seconds=min(native_seconds, paddle_seconds))
