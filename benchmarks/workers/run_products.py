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
block_projections = [
    projection
    for block in model.decoder.spec.blocks
    for projection in (*block.attention.qkv, block.attention.output, *block.mlp.inputs, block.mlp.output)
]


def ours(a, b, flip_a, flip_b):
    left, right = matrix(a, flip_a), matrix(b, flip_b)
    multiply(left, right, new_matrix(left.rows, right.columns))


@paddle.no_grad()
def step_seconds(product, rows):
    """Forward, the input's gradient, and the weight's if it is trained; the head on the supervised tokens alone."""
    tokens = sum(len(row["labels"]) for row in rows)
    supervised = sum(label != -100 for row in rows for label in row["labels"])
    work = [(projection, tokens) for projection in block_projections]
    work.append((model.head.projection, supervised))
    inputs = {(count, width): paddle.ones([count, width]) for p, count in work for width in p.weight.shape}
    start = time.perf_counter()
    for projection, count in work:
        weight = projection.weight
        flipped = projection.transposed
        x, dy = (inputs[count, width] for width in (weight.shape[::-1] if flipped else weight.shape))
        product(x, weight, False, flipped)
        product(dy, weight, False, not flipped)
        if not SPEC["lora"]:
            product(*((dy, x) if flipped else (x, dy)), True, False)
    return time.perf_counter() - start


steps = [SPEC["rows"][i : i + SPEC["batch"]] for i in range(0, len(SPEC["rows"]), SPEC["batch"])]
step_seconds(ours, steps[0])
finish(
    seconds=min(
        sum(step_seconds(product, rows) for rows in steps[SPEC["untimed"] :]) for product in (ours, paddle.matmul)
    )
)
