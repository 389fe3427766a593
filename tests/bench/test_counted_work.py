"""The counter against hand formulas, and the gate that compares its counts."""

import copy
import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from paddle_trainers.bench.gate.counts import MEASURES, compare_counts
from paddle_trainers.callbacks.counted_work import CountedWorkCallback
from paddle_trainers.cli.main import main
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
    frozen, trained = paddle.nn.Linear(5, 7), paddle.nn.Linear(7, 11)
    frozen.weight.stop_gradient = True
    first, second, rows = 2 * 3 * 5 * 7, 2 * 3 * 7 * 11, ones(3, 5)
    assert counted(lambda: trained(frozen(rows)))["matmul_flops"] == first + second
    counts = counted(lambda: trained(frozen(rows)).sum().backward())
    assert counts["matmul_flops"] == first + 3 * second
    assert counts["operators"]["matmul_grad"] == 1


def test_a_product_that_cannot_be_sized_is_still_seen():
    left, right = ones(3, 5), ones(5, 7)
    assert counted(lambda: paddle.einsum("ij,jk->ik", left, right))["unsized_matmul_calls"] == 1


def test_only_work_inside_a_step_counts_and_paddle_is_left_as_it_was():
    counter, values, matmul = CountedWorkCallback(), ones(1000), paddle.matmul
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


BASELINE = {
    "workload": {"steps": 2, "seed": 1},
    "versions": {"paddle": "3.3.1"},
    "totals": dict.fromkeys(MEASURES, 1000),
    "operators": {"add": 1000},
}


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize(
    ("total", "tolerance", "verdict"),
    [(1001, 0, "regression"), (1000, 0, "pass"), (999, 0, "pass"), (1001, 0.01, "pass")],
)
def test_any_more_work_than_the_baseline_fails(measure, total, tolerance, verdict):
    new = copy.deepcopy(BASELINE)
    new["totals"][measure] = total
    comparison = compare_counts(BASELINE, new, tolerance)
    assert comparison.verdict == verdict
    assert any("--accept" in note for note in comparison.notes) == (total != 1000)


def test_a_baseline_of_another_job_is_refused():
    with pytest.raises(UserError, match="seed: 1 -> 2"):
        compare_counts(BASELINE, {**BASELINE, "workload": {"steps": 2, "seed": 2}}, 0)


def test_accepting_never_overwrites_another_file(tmp_path):
    (tmp_path / "config.json").write_text('{"seed": 1}')
    assert main(["bench", "count", "--baseline", str(tmp_path / "config.json"), "--accept"]) == 2
    assert json.loads((tmp_path / "config.json").read_text()) == {"seed": 1}
