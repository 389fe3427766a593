"""Weights in bfloat16, int8 and NF4: each gives what a float32 weight of its values gives."""

import ml_dtypes
import numpy as np
import pytest

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import cpu, reference
from paddle_trainers.kernels.projection import Projection, token_flops
from paddle_trainers.kernels.quantized import NF4_LEVELS, Int8Projection, NestedScales, NF4Projection

FORMATS = ["bfloat16", "bfloat16 [out, in]", "int8", "nf4", "nested nf4"]


def stored(kind, inputs, outputs, block_size=64):
    """A random weight in this format, and its values as [in, out], worked out with NumPy."""
    random = np.random.default_rng(inputs + outputs)
    if kind.startswith("bfloat16"):
        values = random.normal(size=(inputs, outputs)).astype(ml_dtypes.bfloat16).astype("float32")
        transposed = kind != "bfloat16"
        weight = paddle.to_tensor(values.T.copy() if transposed else values).astype("bfloat16")
        return Projection(weight, transposed), values
    if kind == "int8":
        codes = random.integers(-127, 128, (outputs, inputs), dtype="int8")
        scales = random.random(outputs, dtype="float32") / 64
        return Int8Projection(paddle.to_tensor(codes), scales=paddle.to_tensor(scales)), codes.T * scales

    count = inputs * outputs
    blocks = -(-count // block_size)
    codes = random.integers(16, size=count + count % 2, dtype="uint8")
    scales = random.random(blocks, dtype="float32")
    stored_scales = paddle.to_tensor(scales)
    if kind == "nested nf4":
        scale_codes = random.integers(256, size=blocks, dtype="uint8")
        levels = random.random(256, dtype="float32")
        outer = scales[::8].copy()
        stored_scales = NestedScales(*map(paddle.to_tensor, (scale_codes, levels, outer)), 8, 0.125)
        scales = levels[scale_codes] * outer.repeat(8)[:blocks] + np.float32(0.125)
    values = np.float32(NF4_LEVELS)[codes[:count]] * scales.repeat(block_size)[:count]
    weight = paddle.to_tensor(codes[::2, None] * 16 + codes[1::2, None])
    projection = NF4Projection(weight, shape=(outputs, inputs), scales=stored_scales, block_size=block_size)
    return projection, values.reshape(outputs, inputs).T


def output_and_gradient(linear, projection, rows):
    random = np.random.default_rng(0)
    x = paddle.to_tensor(random.standard_normal((rows, projection.in_features), "float32"), stop_gradient=False)
    y = linear(x, [projection])
    y.backward(paddle.to_tensor(random.standard_normal(y.shape, "float32")))
    return y.numpy(), x.grad.numpy()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 19), (192, 80), (1600, 131), (72, 1088)])
def test_a_format_gives_the_bits_that_float32_storage_gives(kind, inputs, outputs):
    projection, values = stored(kind, inputs, outputs)
    dense = Projection(paddle.to_tensor(np.ascontiguousarray(values)))
    assert np.array_equal(projection.dense_weight().contiguous().numpy(), values)
    assert projection.dtype == paddle.float32
    assert token_flops([projection]) == token_flops([dense])
    for rows in (1, 3, 16, 53):
        expected = output_and_gradient(cpu.linear, dense, rows)
        fused = output_and_gradient(cpu.linear, projection, rows)
        plain = output_and_gradient(reference.linear, projection, rows)
        for want, got, plain_got in zip(expected, fused, plain, strict=True):
            np.testing.assert_array_equal(got, want)
            np.testing.assert_allclose(plain_got, want, atol=1e-3)


@pytest.mark.parametrize("ops", [cpu, reference])
def test_a_bfloat16_table_gives_float32_rows(ops):
    projection, values = stored("bfloat16", 9, 5)
    rows = ops.embedding(projection.weight, paddle.to_tensor([8, 0, 8]))
    assert rows.dtype == paddle.float32
    assert np.array_equal(rows.numpy(), values[[8, 0, 8]])
