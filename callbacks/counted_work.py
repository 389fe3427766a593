"""Counts the work that optimizer steps really do. With no clock involved, the counts repeat exactly."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from paddle_trainers.bench.records.schema import WorkCounts
from paddle_trainers.errors import UserError
from paddle_trainers.kernels import native

# Paddle's Python entry points for a matrix product. Those of the second kind take an addend before the factors.
_PLAIN_MATMULS = ("matmul", "mm", "bmm", "linear", "linear_v2", "__matmul__", "__rmatmul__")
_ADDING_MATMULS = ("addmm", "addmm_", "baddbmm")
_MATMUL_OPERATORS = {*_PLAIN_MATMULS, *_ADDING_MATMULS, "einsum", "mv", "multi_dot"}
_OPERATOR_SUFFIX = " infer_meta"  # the profiler has one such event per kernel, forward or backward


class CountedWorkCallback(TrainerCallback):
    """Totals, in `counts`, what this process runs between the beginning and the end of each step.

    Operator calls and allocations come from Paddle's profiler, and our native kernels report themselves. The
    profiler records no shapes, so matrix products are sized at their Python entry points; a product that the
    profiler saw and those did not is counted in `unsized_matmul_calls`.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._operator_calls: Counter[str] = Counter()
        self._matmul_flops = 0
        self._sized_matmul_calls = 0
        self._bytes_allocated = 0
        self._inside_matmul = False
        self._instruments = ExitStack()  # open during a step

    @property
    def counts(self) -> WorkCounts:
        matmul_calls = sum(self._operator_calls[name] for name in _MATMUL_OPERATORS)
        return WorkCounts(
            steps=self._steps,
            operator_calls=self._operator_calls.total(),
            matmul_flops=self._matmul_flops,
            unsized_matmul_calls=max(matmul_calls - self._sized_matmul_calls, 0),
            bytes_allocated=self._bytes_allocated,
            operators=dict(sorted(self._operator_calls.items())),
        )

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if getattr(args, "profiler_options", None):
            raise UserError("count_work and profiler_options both need Paddle's one profiler. Set only one of them.")

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._instruments.close()  # in case the previous step never ended
        self._instruments.enter_context(self._profile())
        self._observe_native_kernels()
        self._patch_matmuls()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._instruments.close()
        self._steps += 1

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._instruments.close()

    @contextmanager
    def _profile(self) -> Iterator[None]:
        profiler = paddle.profiler.Profiler(
            targets=[paddle.profiler.ProfilerTarget.CPU], profile_memory=True, on_trace_ready=lambda _: None
        )
        if profiler.profiler is None:
            raise UserError("count_work needs Paddle's one profiler, which is in use. Delete the other Profiler first.")
        profiler.start()
        yield
        profiler.stop()
        self._count_events(profiler)

    def _count_events(self, profiler: paddle.profiler.Profiler) -> None:
        events = list(profiler.profiler_result.get_data().values())
        while events:
            event = events.pop()
            events.extend(event.children_node)
            if event.name.endswith(_OPERATOR_SUFFIX):
                self._operator_calls[event.name.removesuffix(_OPERATOR_SUFFIX)] += 1
            for change in event.mem_node:
                if change.type == paddle.base.core.TracerMemEventType.Allocate:
                    self._bytes_allocated += change.increase_bytes

    def _observe_native_kernels(self) -> None:
        def count_call(name: str, matmul_flops: int) -> None:
            self._operator_calls[f"native.{name}"] += 1
            self._matmul_flops += matmul_flops

        native.observers.append(count_call)
        self._instruments.callback(native.observers.remove, count_call)

    def _patch_matmuls(self) -> None:
        for owner in (paddle._C_ops, paddle, paddle.Tensor):
            for name in _PLAIN_MATMULS + _ADDING_MATMULS:
                original = getattr(owner, name, None)
                if original is not None:
                    setattr(owner, name, self._counting(original, has_addend=name in _ADDING_MATMULS))
                    self._instruments.callback(setattr, owner, name, original)

    def _counting(self, matmul: Callable[..., paddle.Tensor], *, has_addend: bool) -> Callable[..., paddle.Tensor]:
        def counting_matmul(*args: object, **kwargs: object) -> paddle.Tensor:
            if self._inside_matmul:  # one entry point calls another
                return matmul(*args, **kwargs)
            self._inside_matmul = True
            try:
                result = matmul(*args, **kwargs)
            finally:
                self._inside_matmul = False
            tensors = [item for item in (*args, *kwargs.values()) if isinstance(item, paddle.Tensor)]
            factors = tensors[1:] if has_addend else tensors
            if len(factors) >= 2:
                self._count_matmul(factors[0], factors[1], result)
            return result

        return counting_matmul

    def _count_matmul(self, left: paddle.Tensor, right: paddle.Tensor, result: paddle.Tensor) -> None:
        """Count the product now, and once more per factor that needs a gradient if the backward pass gets here."""
        flops = _matmul_flops(left.shape, right.shape, result.shape)
        self._sized_matmul_calls += 1
        self._matmul_flops += flops
        if result.stop_gradient:
            return
        num_gradients = sum(1 for factor in (left, right) if not factor.stop_gradient)

        def count_backward(gradient: paddle.Tensor) -> None:
            self._matmul_flops += num_gradients * flops

        result.register_hook(count_backward)


def _matmul_flops(left: list[int], right: list[int], result: list[int]) -> int:
    """From the three shapes: 2 x the result's size x the length k that is summed over."""
    if 0 in result:
        return 0
    if len(left) == 1:
        k = left[0]
    elif len(right) == 1:
        k = right[0]
    else:
        # However the factors are transposed, k^2 = mk x kn / mn.
        k = math.isqrt(math.prod(left[-2:]) * math.prod(right[-2:]) // math.prod(result[-2:]))
    return 2 * math.prod(result) * k
