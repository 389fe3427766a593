"""Counts the work that optimizer steps really do. With no clock involved, the counts repeat exactly."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels import native

from paddlenlp.trainer import TrainerCallback  # isort: skip

_PRODUCTS = ("matmul", "mm", "bmm", "linear", "linear_v2", "addmm", "addmm_", "baddbmm", "__matmul__", "__rmatmul__")
_PRODUCT_OPERATORS = {*_PRODUCTS, "einsum", "mv", "multi_dot"}
_OPERATOR_MARK = " infer_meta"  # the profiler has one such event per kernel, forward or backward


class CountedWorkCallback(TrainerCallback):
    """Totals, in `counts`, what this process runs between the beginning and the end of each step.

    Operator calls and allocations come from Paddle's profiler, and our native kernels report themselves. The
    profiler records no shapes, so matrix products are sized at their Python entry points; a product that the
    profiler saw and those did not is counted in `unsized_matmul_calls`.
    """

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._operators: Counter[str] = Counter()
        self._watching = ExitStack()
        self._inside_product = False

    @property
    def counts(self) -> dict[str, Any]:
        products = sum(calls for name, calls in self._operators.items() if name in _PRODUCT_OPERATORS)
        return {
            "steps": self._totals["steps"],
            "operator_calls": self._operators.total(),
            "matmul_flops": self._totals["matmul_flops"],
            "unsized_matmul_calls": max(products - self._totals["sized_products"], 0),
            "bytes_allocated": self._totals["bytes_allocated"],
            "operators": dict(sorted(self._operators.items())),
        }

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if getattr(args, "profiler_options", None):
            raise UserError("count_work and profiler_options both need Paddle's one profiler. Set only one of them.")

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching.close()
        self._watching.enter_context(self._profiling())
        native.observers.append(self._count_native)
        self._watching.callback(native.observers.remove, self._count_native)
        for owner in (paddle._C_ops, paddle, paddle.Tensor):
            for name in _PRODUCTS:
                if original := getattr(owner, name, None):
                    setattr(owner, name, self._sized(original, adds_first="addmm" in name or "addbmm" in name))
                    self._watching.callback(setattr, owner, name, original)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching.close()
        self._totals["steps"] += 1

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching.close()

    @contextmanager
    def _profiling(self) -> Iterator[None]:
        profiler = paddle.profiler.Profiler(
            targets=[paddle.profiler.ProfilerTarget.CPU], profile_memory=True, on_trace_ready=lambda _: None
        )
        if profiler.profiler is None:
            raise UserError("count_work needs Paddle's one profiler, which is in use. Delete the other Profiler first.")
        profiler.start()
        yield
        profiler.stop()
        events = list(profiler.profiler_result.get_data().values())
        while events:
            event = events.pop()
            events += event.children_node
            if event.name.endswith(_OPERATOR_MARK):
                self._operators[event.name.removesuffix(_OPERATOR_MARK)] += 1
            for change in event.mem_node:
                if change.type == paddle.base.core.TracerMemEventType.Allocate:
                    self._totals["bytes_allocated"] += change.increase_bytes

    def _count_native(self, name: str, matmul_flops: int) -> None:
        self._operators[f"native.{name}"] += 1
        self._totals["matmul_flops"] += matmul_flops

    def _sized(self, product: Callable[..., Any], *, adds_first: bool) -> Callable[..., Any]:
        def counting(*arguments: Any, **named: Any) -> Any:
            if self._inside_product:
                return product(*arguments, **named)
            self._inside_product = True
            try:
                result = product(*arguments, **named)
            finally:
                self._inside_product = False
            tensors = [item for item in (*arguments, *named.values()) if isinstance(item, paddle.Tensor)]
            factors = tensors[1:3] if adds_first else tensors[:2]
            if len(factors) == 2:
                self._count_product(factors[0], factors[1], result)
            return result

        return counting

    def _count_product(self, left: Any, right: Any, result: Any) -> None:
        """Count the product now, and once more per factor that needs a gradient if the backward pass gets here."""
        flops = _product_flops(left.shape, right.shape, result.shape)
        self._totals.update(sized_products=1, matmul_flops=flops)
        if not result.stop_gradient:
            backward = flops * ((not left.stop_gradient) + (not right.stop_gradient))
            result.register_hook(lambda _: self._totals.update(matmul_flops=backward))


def _product_flops(left: list[int], right: list[int], result: list[int]) -> int:
    """2 x the result's size x the summed length k. However the factors are transposed, k^2 = mk x kn / mn."""
    if 0 in result:
        return 0
    if len(left) == 1 or len(right) == 1:
        return 2 * math.prod(result) * min(left, right, key=len)[0]
    return 2 * math.prod(result) * math.isqrt(math.prod(left[-2:]) * math.prod(right[-2:]) // math.prod(result[-2:]))
