"""A model that Paddle's fleet splits over ranks: by sharding stage 3, or by tensor or pipeline parallelism."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.config.inherited import has_paddlenlp_checkpoints, model_parallel_mode, sharding_options
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Batch, as_array
from paddle_trainers.data.batching.loaders import MicroBatch
from paddle_trainers.errors import UserError
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.optim import clipping
from paddle_trainers.parallel import parts, process, ranks
from paddle_trainers.runners import pipeline
from paddle_trainers.runners.fused_layers import fuse_layers
from paddle_trainers.totals import Totals
from paddle_trainers.trainers.inherited import on_cpu
from paddle_trainers.trainers.step import SteppedTrainer, Steps


def prepare_model(model: paddle.nn.Layer, args: TrainingArguments, settings: TrainerSettings) -> None:
    _check(model, args, settings)
    parts.mark_second_copies(model)
    if settings.fast_path and not on_cpu():
        fuse_layers(model, kernels_for("bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"))


def _check(model: paddle.nn.Layer, args: TrainingArguments, settings: TrainerSettings) -> None:
    """Refuses what would go wrong without a word."""
    mode = model_parallel_mode(args)
    is_stage3 = "stage3" in sharding_options(args)
    if settings.adafactor and (is_stage3 or args.tensor_parallel_degree > 1):
        raise UserError(f"adafactor needs whole matrices, and {mode} cuts them. Remove it, or use sharding=stage2.")
    if is_stage3 and args.load_best_model_at_end and has_paddlenlp_checkpoints(args):
        raise UserError(
            "PaddleNLP's checkpoints cannot give sharding=stage3 its best weights back. Remove load_best_model_at_end "
            "and early_stopping_patience, or the setting that asks for those checkpoints."
        )
    if args.tensor_parallel_degree > 1 and not any(map(parts.is_tensor_slice, model.parameters())):
        notice("tensor_parallel_degree has no effect on a model that was loaded whole: its ranks do the same work.")
    is_fused = getattr(getattr(model, "config", None), "fuse_attention_ffn", False)
    is_wrapped = hasattr(model, "lora_config")
    if (is_fused or is_wrapped) and not has_paddlenlp_checkpoints(args):
        raise UserError(
            f"Under {mode}, only PaddleNLP can save a model with fuse_attention_ffn or with its own LoRA. Set "
            "paddlenlp_checkpoints."
        )


class SplitModelSteps(Steps):
    """Make it before the fleet wraps the optimizer. The fleet exchanges the gradients."""

    def __init__(self, trainer: SteppedTrainer) -> None:
        super().__init__(trainer)
        self.parameters = super().own_parameters()
        self.device = paddle.get_device()
        # With that key, the fleet's stage 1 may join its parameters in buffers that only its own clipping knows.
        if not ("stage1" in sharding_options(self.args) and self.args.sharding_parallel_config):
            clipping.clip_by_measure(trainer.optimizer, self._measure_norm)

    def own_parameters(self) -> list[paddle.Tensor]:
        if "stage3" in sharding_options(self.args):
            return list(map(parts.as_optimized, self.parameters))
        return super().own_parameters()

    def _run_batch(self, batch: MicroBatch, is_last: bool) -> Totals:
        trainer = self.trainer
        if self.args.pipeline_parallel_degree > 1:
            return self._run_pipeline(batch) if is_last else Totals()
        trainer.task.context.split_model = trainer.model_wrapped
        options = replace(self._options(self.loss_scale() * self._token_weight()), recompute=False)
        if batch and (as_array(batch["labels"]) != IGNORE_INDEX).any():
            return trainer.task.run_batch(batch, options)
        # The other ranks wait for this one in every layer, forward and backward.
        trainer.task.run_batch(self._idle_batch(), replace(options, scale=0.0))
        return Totals()

    def _idle_batch(self) -> Batch:
        length = self.trainer.model.config.seq_length if self.args.sequence_parallel else 2
        zeros = np.zeros((1, length), np.int64)
        return {"input_ids": zeros, "labels": zeros}

    def _run_pipeline(self, batch: MicroBatch) -> Totals:
        trainer = self.trainer
        model = trainer.model_wrapped
        args = self.args
        # The pipeline applies the loss scale by itself.
        options = replace(self._options(self._token_weight()), smoothing=trainer.task.settings.label_smoothing)

        def run(inputs: dict[str, paddle.Tensor]) -> None:
            for rows in np.arange(len(inputs["labels"])).reshape(args.gradient_accumulation_steps, -1):
                micro_batch = {name: tensor[rows[0] : rows[-1] + 1] for name, tensor in inputs.items()}
                trainer.training_pipeline_step(model, micro_batch)

        batches = [each for each in batch.step if each] or [_without_labels(self._idle_batch())]
        return pipeline.run(model, batches, options, run)

    def _measure_norm(self, gradients: clipping.Gradients) -> float:
        """The optimizer calls this with the gradients of this rank's part, once the loss scale is off them."""
        by_holders = defaultdict(list)
        for parameter, gradient in gradients:
            if not parts.is_second_copy(parameter):
                by_holders[parts.holders(parameter)].append(gradient)
        own = sum(clipping.sum_of_squares(same) / holders for holders, same in by_holders.items())
        if paddle.get_device() != self.device:  # an offloaded optimizer runs on the CPU, and ranks talk on the GPU
            own = float(own)
        with process.on_device(self.device):
            norm = math.sqrt(ranks.add_up([own])[0])
        self._note_norm(norm)
        return norm


def _without_labels(batch: Batch) -> Batch:
    return {**batch, "labels": np.full_like(batch["labels"], IGNORE_INDEX)}
