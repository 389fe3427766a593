"""The counter against hand formulas."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from paddle_trainers.callbacks.counted_work import CountedWorkCallback
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels import native


@contextmanager
def one_step(counter):
    counter.on_step_begin(None, None, None)
    try:
        yield
    finally:
        counter.on_step_end(None, None, None)


def counted(work):
    counter = CountedWorkCallback()
    with one_step(counter):
        work()
    return counter.counts


def ones(*shape):
    return paddle.ones(shape)


@pytest.mark.parametrize(
    ("product", "shapes", "flops"),
    [
        (lambda a, b: a @ b, [(3, 5), (5, 7)], 2 * 3 * 5 * 7),
        (lambda a, b: a.matmul(b), [(2, 3, 5), (5, 7)], 2 * 2 * 3 * 5 * 7),
        (lambda a, b: paddle.matmul(x=a, y=b, transpose_x=True), [(5, 3), (5, 7)], 2 * 3 * 5 * 7),
        (lambda a, b: paddle.matmul(a, b, transpose_y=True), [(4, 1, 3, 5), (2, 7, 5)], 2 * 8 * 3 * 5 * 7),
        (lambda a, b: paddle.matmul(a, b), [(3, 5), (5,)], 2 * 3 * 5),
        (lambda a, b: paddle.bmm(a, b), [(2, 3, 5), (2, 5, 7)], 2 * 2 * 3 * 5 * 7),
        (lambda c, a, b: paddle.addmm(c, a, b), [(3, 7), (3, 5), (5, 7)], 2 * 3 * 5 * 7),
        (lambda a, b, c: paddle.nn.functional.linear(a, b, c), [(2, 3, 5), (5, 7), (7,)], 2 * 2 * 3 * 5 * 7),
    ],
)
def test_each_way_to_multiply_is_sized_once(product, shapes, flops):
    factors = [ones(*shape) for shape in shapes]
    counts = counted(lambda: product(*factors))
    assert (counts["matmul_flops"], counts["unsized_matmul_calls"]) == (flops, 0)


def test_backward_products_count_only_where_a_gradient_is_really_computed():
    frozen = paddle.nn.Linear(5, 7)
    trained = paddle.nn.Linear(7, 11)
    frozen.weight.stop_gradient = True
    first = 2 * 3 * 5 * 7
    second = 2 * 3 * 7 * 11
    rows = ones(3, 5)
    assert counted(lambda: trained(frozen(rows)))["matmul_flops"] == first + second
    counts = counted(lambda: trained(frozen(rows)).sum().backward())
    assert counts["matmul_flops"] == first + 3 * second
    assert counts["operators"]["matmul_grad"] == 1


def test_a_product_that_cannot_be_sized_is_still_seen():
    left = ones(3, 5)
    right = ones(5, 7)
    assert counted(lambda: paddle.einsum("ij,jk->ik", left, right))["unsized_matmul_calls"] == 1


def test_only_work_inside_a_step_counts_and_paddle_is_left_as_it_was():
    counter = CountedWorkCallback()
    values = ones(1000)
    matmul = paddle.matmul
    for _ in range(2):
        with one_step(counter):
            values.exp().sin()
            for observer in native.observers:
                observer("attention", 50)
        values.cos()
    counts = counter.counts
    assert counts["operators"] == {"exp": 2, "native.attention": 2, "sin": 2}
    assert (counts["steps"], counts["operator_calls"], counts["matmul_flops"]) == (2, 6, 100)
    assert counts["bytes_allocated"] == 4 * 4000
    assert paddle.matmul is matmul
    assert not native.observers


def test_it_cannot_share_the_profiler():
    with pytest.raises(UserError, match="profiler_options"):
        CountedWorkCallback().on_train_begin(SimpleNamespace(profiler_options="timer_only=False"), None, None)
