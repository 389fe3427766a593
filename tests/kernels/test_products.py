"""The products of `linear` against NumPy's in float64, in float32 and under bf16."""

import ml_dtypes
import numpy as np
import pytest

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import cpu, native, probes, reference
from paddle_trainers.kernels.cpu import bf16
from paddle_trainers.kernels.projection import LoraTerm, Projection
from tests.kernels.test_formats import FORMATS, output_and_gradient, stored
from tests.kernels.test_ops import SIZES


@pytest.fixture(autouse=True)
def one_thread_afterwards(processor):
    yield
    native.set_threads(1)


def rounded(values):
    return values.astype(ml_dtypes.bfloat16).astype("float64")


def exact(values):
    return values.astype("float64")


def trained(values):
    return paddle.to_tensor(values, stop_gradient=False)


def as_multiplied(linear, projection):
    """The weight as the product sees it."""
    with paddle.no_grad():
        return exact(linear(paddle.eye(projection.in_features), [projection]).numpy())


@pytest.mark.parametrize("linear", [cpu.linear, bf16.linear])
def test_products_of_random_shapes_equal_numpys(linear):
    """Under bf16 the factors are rounded, and nothing else is: the sums are as good as float32's."""
    factor = rounded if linear is bf16.linear and bf16.has_instructions() else exact
    kept = rounded if linear is bf16.linear else exact
    random = np.random.default_rng(0)
    for _ in range(60):
        rows, inputs, outputs = random.choice([1, 5, 16, 24, 25, 64, 97, 200, 900, 1700], 3, p=[0.11] * 8 + [0.06] * 2)
        transposed = bool(random.integers(2))
        shapes = [(rows, inputs), (inputs, outputs), (rows, outputs)]
        x, weight, dy = (random.standard_normal(shape, "float32") for shape in shapes)
        x_tensor = trained(x)
        weight_tensor = trained(weight.T.copy() if transposed else weight)
        native.set_threads(int(random.integers(1, 4)))
        y = linear(x_tensor, [Projection(weight_tensor, transposed)] * 2)
        y.backward(paddle.to_tensor(np.tile(dy, 2)))

        d_weight = weight_tensor.grad.numpy()
        seen = as_multiplied(linear, Projection(weight_tensor, transposed))
        np.testing.assert_allclose(seen, weight, rtol=2**-7 if factor is rounded else 0)
        np.testing.assert_allclose(y.numpy(), np.tile(factor(x) @ seen, 2), atol=1e-3)
        np.testing.assert_allclose(x_tensor.grad.numpy(), 2 * factor(dy) @ seen.T, atol=2e-3)
        np.testing.assert_allclose(d_weight.T if transposed else d_weight, 2 * kept(x).T @ factor(dy), atol=2e-3)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(576, 192), (301, 203)])
def test_an_update_far_below_bfloat16s_gap_reaches_the_product(shape, transposed):
    """Rounding to the nearest would hide it from weights that a bfloat16 file gave."""
    random = np.random.default_rng(0)
    start = rounded(random.normal(0, 0.1, shape))
    update = 1e-5 * random.choice([-1, 1], shape)

    def seen(weight):
        stored_weight = np.ascontiguousarray(weight.T if transposed else weight, "float32")
        return as_multiplied(bf16.linear, Projection(trained(stored_weight), transposed))

    np.testing.assert_array_equal(seen(start), start)
    share_applied = ((seen(start + update) - start) * update).sum() / (update**2).sum()
    assert share_applied == pytest.approx(1, abs=0.1)


def test_a_frozen_weight_is_rounded_to_the_nearest():
    weight = np.random.default_rng(0).standard_normal((70, 90), "float32")
    factor = rounded if bf16.has_instructions() else exact
    np.testing.assert_array_equal(as_multiplied(bf16.linear, Projection(paddle.to_tensor(weight))), factor(weight))


@pytest.mark.parametrize("op", ["linear", "activate", "gated", "swiglu"])
@pytest.mark.parametrize("sizes", SIZES)
def test_bf16_values_and_gradients_are_near_the_references(op, sizes):
    native.set_threads(2)
    probes.compare(op, getattr(bf16, op), getattr(reference, op), "bfloat16", sizes)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("inputs", "outputs"), [(37, 19), (1632, 131)])
def test_under_bf16_too_a_format_gives_the_bits_that_float32_storage_gives(kind, inputs, outputs):
    projection, values = stored(kind, inputs, outputs)
    dense = Projection(paddle.to_tensor(np.ascontiguousarray(values)))
    for rows in (1, 3, 53):
        expected = output_and_gradient(bf16.linear, dense, rows)
        for want, got in zip(expected, output_and_gradient(bf16.linear, projection, rows), strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("linear", [cpu.linear, bf16.linear])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(linear, kind):
    projection, _ = stored(kind, 2304, 200, block_size=128)
    projection.bias = paddle.randn([200])
    projection.lora = LoraTerm(paddle.randn([2304, 8]), paddle.randn([8, 200]), 0.3)
    x = paddle.randn([100, 2304])
    alone = linear(x[:1], [projection]).numpy()
    native.set_threads(3)
    for rows in (1, 7, 100):
        assert np.array_equal(linear(x[:rows], [projection]).numpy()[:1], alone)
