"""Refuses a run that cannot fit, and describes one for `dry_run`."""

from dataclasses import dataclass, replace
from itertools import compress, product
from typing import Any

import psutil

from paddle_trainers.checkpoint.model_folders import find_model
from paddle_trainers.config.inherited import model_parallel_mode, sharding_options
from paddle_trainers.config.quantization import NF4, Quantization
from paddle_trainers.config.task_names import DECODER_TASKS
from paddle_trainers.console import say
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.jobs.inputs import JobInputs, model_name
from paddle_trainers.jobs.memory.estimate import ACTIVATIONS, Setup
from paddle_trainers.jobs.memory.limits import Limit, host_limit, in_words
from paddle_trainers.jobs.memory.model_size import ModelSize
from paddle_trainers.jobs.memory.workload import Workload
from paddle_trainers.jobs.model import check_adapter_use, is_base_frozen, run_quantization, weight_dtype
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.parallel import process, ranks
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.inherited import on_cpu

_GROWTH = 80 * 2**20  # what the program itself takes beyond its size at the time of the estimate
_DOUBT = 1.1  # a run is refused only if the estimate is this much above the limit


@dataclass(frozen=True)
class _Budget:
    limit: Limit
    program: int  # the bytes of the limit that the process needs without a model

    @classmethod
    def here(cls) -> "_Budget":
        if on_cpu():
            return cls(host_limit(), psutil.Process().memory_info().rss + _GROWTH)
        return cls(Limit(paddle.device.cuda.get_device_properties().total_memory, "the GPU's memory"), 0)

    def peak(self, setup: Setup) -> float:
        return self.program + sum(setup.parts().values())

    def refuses(self, setup: Setup) -> bool:
        """On a GPU only the parts count that are sure, since activations have not been measured there."""
        unsure = 0 if setup.on_cpu else setup.parts()[ACTIVATIONS]
        return self.peak(setup) - unsure > _DOUBT * self.limit.size


def check_memory(args: FinetuneArguments, inputs: JobInputs) -> None:
    """Every rank calls it."""
    if args.check_memory:
        setup = _setup(args, Workload.of(args, inputs.datasets), inputs.head)
        if setup is not None and _Budget.here().refuses(setup):
            process.release_freed_memory()  # an earlier run in this process may have left some
        ranks.together(lambda: _require_fit(args, setup, _Budget.here()))


def describe_run(args: FinetuneArguments, inputs: JobInputs) -> None:
    workload = Workload.of(args, inputs.datasets)
    setup = _setup(args, workload, inputs.head)
    if args.do_train:
        say(f"steps: {workload.steps:,}")
        say(f"tokens: about {workload.tokens:,}, and up to {workload.training.tokens:,} in a micro-batch")
    if setup is None:
        say("memory: not estimated, since the fast path does not describe this model")
        return
    budget = _Budget.here()
    parts = {**setup.parts(), "program": budget.program}
    say(f"peak memory: about {in_words(budget.peak(setup))} a rank")
    for name, size in parts.items():
        say(f"  {name:<12}{in_words(size):>12}")
    say(f"limit: {in_words(budget.limit.size)}, by {budget.limit.name}")
    if args.check_memory:
        _require_fit(args, setup, budget)


def _setup(args: FinetuneArguments, workload: Workload, head: HeadSpec | None) -> Setup | None:
    """None for a model that we cannot describe."""
    quantization = run_quantization(args)
    check_adapter_use(args)
    folder, base_name = find_model(model_name(args))
    if base_name is not None:
        folder, _ = find_model(base_name)
    model = ModelSize.of(folder, args, head)
    if model is None:
        return None
    fast = args.fast_path and not model_parallel_mode(args)
    stages = sharding_options(args)
    shards = max(args.sharding_parallel_degree, 1)
    parts = max(args.tensor_parallel_degree, 1) * max(args.pipeline_parallel_degree, 1)
    return Setup(
        model=model,
        training=workload.training,
        evaluation=workload.evaluation,
        causal_lm=args.task in DECODER_TASKS,
        compares_rows=workload.compares_rows,
        padded_length=args.max_length if args.pad_to_max_length or args.sequence_parallel else 0,
        on_cpu=on_cpu(),
        fast=fast,
        half_products=(args.bf16 or args.fp16) and (fast or not on_cpu()),
        half_weights=weight_dtype(args) != "float32",
        float32_gradients=args.amp_master_grad,
        frozen=is_base_frozen(args),
        quantization=quantization,
        adafactor=args.adafactor or "offload" in stages,  # either leaves next to no state on the device
        recompute=args.recompute,
        new_tokens=args.tgt_length if args.eval_with_do_generation else 0,
        beams=args.num_beams,
        weight_ranks=parts * (shards if "stage3" in stages else 1),
        gradient_ranks=parts * (1 if "stage1" in stages else shards),
        optimizer_ranks=parts * shards,
        activation_ranks=parts * args.sequence_parallel_size,
    )


def _require_fit(args: FinetuneArguments, setup: Setup | None, budget: _Budget) -> None:
    if setup is None or not budget.refuses(setup):
        return
    raise UserError(
        f"This run needs about {in_words(budget.peak(setup))}, and {budget.limit.name} allows "
        f"{in_words(budget.limit.size)}. {_advice(args, setup, budget)} To try it as it is, set check_memory=false."
    )


def _advice(args: FinetuneArguments, setup: Setup, budget: _Budget) -> str:
    """Tries every set of remedies, and takes a later remedy only if all the earlier ones together are not enough."""
    remedies = _remedies(args, setup)
    least = budget.peak(setup)
    for picks in product((False, True), repeat=len(remedies)):
        chosen = dict(compress(remedies.items(), reversed(picks)))
        changed = setup
        for changes in chosen.values():
            changed = replace(changed, **changes)
        if changed.quantization and not changed.frozen:
            continue
        least = min(least, budget.peak(changed))
        if budget.peak(changed) <= budget.limit.size:
            return f"It would take about {in_words(budget.peak(changed))} with {', '.join(chosen)}."
    sizes = "max_length or the batch size" if setup.compares_rows else "max_length"
    return (
        f"The settings that save memory bring it down only to about {in_words(least)}. Choose a smaller model, lower "
        f"{sizes}, or give it more memory."
    )


def _remedies(args: FinetuneArguments, setup: Setup) -> dict[str, dict[str, Any]]:
    """Settings, with what each changes. Those that change the result least come first."""
    accumulation = args.per_device_train_batch_size * args.gradient_accumulation_steps
    remedies: dict[str, dict[str, Any]] = {}
    if not setup.compares_rows:  # or else smaller batches would change the loss
        remedies["per_device_eval_batch_size=1"] = {"evaluation": setup.evaluation.of_one_row()}
        one_row = f"per_device_train_batch_size=1, gradient_accumulation_steps={accumulation}"
        remedies[one_row] = {"training": setup.training.of_one_row()}
    remedies["recompute=true"] = {"recompute": True}
    if not setup.on_cpu:
        remedies["bf16=true, fp16_opt_level=O2"] = {"half_products": True, "half_weights": True}
    elif setup.fast:
        remedies["bf16=true"] = {"half_products": True}
    if not model_parallel_mode(args):
        remedies["adafactor=true"] = {"adafactor": True}
        if args.continue_training or args.benchmark:
            remedies["lora=true"] = {"frozen": True}
        remedies[f"weight_quantize_algo={NF4}"] = {"quantization": Quantization(NF4)}
    return remedies
