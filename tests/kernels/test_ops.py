"""Each fused operation against its reference, and the references against formulas."""

import numpy as np
import pytest

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import cpu, cuda, native, probes, reference
from paddle_trainers.kernels.dispatch import OPS, Kernels, kernels_for
from paddle_trainers.kernels.operands import AttentionHeads, AttentionOptions, CacheCursor, Spans
from paddle_trainers.kernels.probes import ProbeSizes
from paddle_trainers.kernels.projection import Projection

CAUSAL = AttentionOptions(1.0, causal=True)
SIZES = [
    ProbeSizes((1,), 2, (1,), AttentionHeads(1, 1, 2), 1),
    ProbeSizes((5, 7, 1, 3), 131, (192, 65), AttentionHeads(9, 3, 64), 8),
    ProbeSizes((130, 49, 64), 801, (1601, 7), AttentionHeads(6, 1, 10), 17),
]


@pytest.fixture(autouse=True)
def one_thread_afterwards():
    yield
    native.set_threads(1)


@pytest.mark.parametrize(("sizes", "threads"), list(zip(SIZES, (1, 3, 2), strict=True)))
@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients_equal_the_references(op, sizes, threads):
    native.set_threads(threads)
    probes.compare(op, getattr(cpu, op), getattr(reference, op), "float32", sizes)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("op", [op for op in OPS if hasattr(cuda, op)])
def test_cuda_values_and_gradients_equal_the_references(op, dtype):
    probes.compare(op, getattr(cuda, op), getattr(reference, op), dtype, ProbeSizes())


def test_a_rows_product_does_not_depend_on_its_batch_or_the_threads():
    x, weight = paddle.randn([100, 900]), [Projection(paddle.randn([900, 192]))]
    alone = cpu.linear(x[:1], weight).numpy()
    native.set_threads(3)
    assert all(np.array_equal(cpu.linear(x[:rows], weight).numpy()[:1], alone) for rows in (1, 7, 100))


def test_the_reference_of_attention_is_the_formula():
    random, heads = np.random.RandomState(0), AttentionHeads(4, 2, 3)
    q, kv, bias = (random.normal(size=shape).astype("float32") for shape in [(2, 12), (5, 12), (4, 3)])
    expected = np.zeros((2, 4, 3))
    for i, head in np.ndindex(2, 4):
        keys, values = kv.reshape(5, 2, 2, 3)[: i + 4, :, head // 2].transpose(1, 0, 2)
        weights = np.exp(
            0.4 * keys @ q.reshape(2, 4, 3)[i, head] + bias[head, np.maximum(np.arange(i + 4) - (i + 3), -1) + 1]
        )
        expected[i, head] = weights @ values / weights.sum()
    q, kv, bias = map(paddle.to_tensor, (q, kv, bias))
    found = reference.general_attention(q, kv, Spans([2]), Spans([5]), heads, AttentionOptions(0.4, causal=True), bias)
    np.testing.assert_allclose(found.numpy(), expected.reshape(2, 12), atol=1e-5)


@pytest.mark.parametrize("window", [1, 5, 64, 70, 199, 200])
def test_a_window_hides_the_keys_that_lie_further_back(window):
    heads = AttentionHeads(1, 1, 2)
    qkv = np.random.RandomState(0).normal(size=(200, 6)).astype("float32")
    distances = np.arange(200)[:, None] - np.arange(200)
    weights = np.exp(3 * np.tanh(qkv[:, :2] @ qkv[:, 2:4].T / 3)) * (distances >= 0) * (distances < window)
    options = CAUSAL._replace(window=window, cap=3.0)
    for ops in (cpu, reference):
        found = ops.attention(paddle.to_tensor(qkv), Spans([200]), heads, options)
        np.testing.assert_allclose(found.numpy(), weights @ qkv[:, 4:] / weights.sum(1, keepdims=True), atol=1e-5)
    assert options.pairs(Spans([200]), Spans([200])) == np.count_nonzero(weights)
    assert options.pairs(Spans([30]), Spans([200])) == np.count_nonzero(weights[-30:])


def test_dropout_drops_its_share_and_seeds_are_independent():
    first, second = (cpu.dropout(paddle.ones([500, 400]), 0.25, seed).numpy() for seed in (1, 2))
    assert np.unique(first) == pytest.approx([0, 4 / 3]) and first.mean() == pytest.approx(1, abs=0.005)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.01
    assert abs(np.corrcoef(first[:, 1:].ravel(), first[:, :-1].ravel())[0, 1]) < 0.01


def test_extreme_logits_stay_finite_and_a_nan_is_not_hidden():
    logits = paddle.to_tensor([[1e4, -1e4, 0.0], [float("nan"), 1.0, 2.0]])
    losses = cpu.cross_entropy(logits, paddle.to_tensor([1, 2]), 0.0, 1.0)
    assert losses.nll[0] == 2e4 and losses.gradient[0].tolist() == [1, -1, 0] and losses.nll[1].isnan()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: cpu.linear(x, [Projection(paddle.ones([5, 3]))]),
        lambda x: cpu.linear(x.astype("float64"), [Projection(paddle.ones([6, 3]))]),
        lambda x: cpu.linear(x, [Projection(paddle.ones([3, 6]).T)]),
        lambda x: cpu.linear(x, [Projection(paddle.ones([6, 3], "float16"))]),
        lambda x: cpu.linear(x, [Projection(paddle.ones([6, 3]), bias=paddle.ones([4]))]),
        lambda x: cpu.add_rms_norm(x, None, paddle.ones([5]), 1e-6),
        lambda x: cpu.add_rms_norm(x, x[:2], paddle.ones([6]), 1e-6),
        lambda x: cpu.swiglu(x[:, :5]),
        lambda x: cpu.rotary(x, x[:3, :1], x[:3, :1], AttentionHeads(1, 1, 2)),
        lambda x: cpu.attention(x, Spans([3, 2]), AttentionHeads(1, 1, 2), CAUSAL),
        lambda x: cpu.attention(x, Spans([4, 0]), AttentionHeads(1, 1, 2), CAUSAL),
        lambda x: cpu.attention(x, Spans([4]), AttentionHeads(1, 1, 2), AttentionOptions(1, window=2)),
        lambda x: cpu.rotary(x, x[:, :2].clone(), x[:, :2].clone(), AttentionHeads(1, 1, 2)),
        lambda x: cpu.qk_norm(x, paddle.ones([3]), paddle.ones([2]), AttentionHeads(1, 1, 2), 1e-6),
        lambda x: cpu.general_attention(
            x[:, :2], x[:3, :4], Spans([4]), Spans([3]), AttentionHeads(1, 1, 2), AttentionOptions(1, True)
        ),
        lambda x: cpu.cached_attention(
            x[:1], paddle.ones([4, 4]), CacheCursor(np.array([0]), np.array([2]), 2), AttentionHeads(1, 1, 2), CAUSAL
        ),
        lambda x: cpu.cached_attention(
            x[:1], paddle.ones([4, 4]), CacheCursor(np.array([2]), np.array([0]), 2), AttentionHeads(1, 1, 2), CAUSAL
        ),
        lambda x: cpu.cross_entropy(x, paddle.to_tensor([0, 1, 2, 6]), 0.0, None),
        lambda x: cpu.embedding(x, paddle.to_tensor([-1])),
    ],
)
def test_wrong_shapes_and_types_are_refused(call):
    with pytest.raises((ValueError, TypeError)):
        call(paddle.ones([4, 6]))


def test_an_operation_that_disagrees_or_fails_is_dropped_with_a_notice(capsys):
    class Faulty:
        linear = cpu.linear

        def swiglu(gate_up):
            return reference.swiglu(gate_up).detach() + 0 * gate_up.sum()  # right values, wrong gradient

        def rotary(*arguments):
            raise RuntimeError("no such kernel")

    kernels = Kernels(Faulty)
    assert kernels.fused == ["linear"] and kernels.swiglu is reference.swiglu and kernels.rotary is reference.rotary
    notices = capsys.readouterr().err
    assert (
        "fused swiglu is not used (its result 1 differs" in notices
        and "fused rotary is not used (no such kernel)" in notices
    )
    assert kernels_for().fused == list(OPS)
