"""The trainer for causal language models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.checkpoint.split_model import pipeline_evaluation
from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Collator, as_array, padded, real_positions
from paddle_trainers.data.batching.row_accuracy import right_rows
from paddle_trainers.data.batching.unpadded import NotPackable
from paddle_trainers.data.text.example import Example
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.generation.generator import Generator
from paddle_trainers.models.config import context_length
from paddle_trainers.runners import causal_lm as paths
from paddle_trainers.runners.llama_layers import unsupported_reason
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.tasks.text_outputs import TextScorer, decode, text_file, text_record
from paddle_trainers.totals import Totals
from paddle_trainers.trainers.evaluation import Prediction, Record, Scorer
from paddle_trainers.trainers.two_paths import TwoPathTrainer

PROMPTS = "prompts"  # in a batch from our own data: each row's prompt, beside its teacher-forced tokens


class LlamaTrainer(TwoPathTrainer):
    """Takes `do_generation`, then the keyword arguments of PaddleNLP's Trainer. Labels must already be shifted.

    With `do_generation`, evaluation also writes up to `args.tgt_length` new tokens for each row. An evaluation batch
    then holds the prompts in `input_ids` and the references in `labels`.
    """

    data_collator: Any
    default_decay_ratio = 0.1
    takes_encoder_decoders = False

    def __init__(self, do_generation: bool = False, **trainer_kwargs: Any) -> None:
        if not isinstance(do_generation, bool | int):
            raise UserError("LlamaTrainer's first argument is do_generation. Pass the model by name: model=model.")
        if isinstance(trainer_kwargs.get("model"), TaskModel):
            raise UserError("The model has a task's head, and writes no text. Set task, or in Python use TaskTrainer.")
        config = getattr(trainer_kwargs.get("model"), "config", None)
        if getattr(config, "is_encoder_decoder", False) and not self.takes_encoder_decoders:
            raise UserError("The model is an encoder-decoder. Give it to Seq2SeqTrainer.")
        super().__init__(**trainer_kwargs)
        self.do_generation = bool(do_generation)
        self._vocabulary = getattr(config, "vocab_size", None)
        self._context = context_length(vars(config)) if config else None
        eos = self._special_id("eos") if self.tokenizer is not None else getattr(config, "eos_token_id", None)
        self._eos_ids = [int(token) for token in np.ravel([] if eos is None else eos)]
        pad = self._special_id("pad") if self.tokenizer is not None else getattr(config, "pad_token_id", None)
        self._pad_id = next(iter(self._eos_ids), 0) if pad is None else pad
        if trainer_kwargs.get("data_collator") is None:
            self.data_collator = Collator(self._pad_id)
        self._custom_loss = self.criterion is not None or type(self).compute_loss is not TwoPathTrainer.compute_loss
        self._check_options()

    def _special_id(self, name: str) -> int | None:
        return getattr(self.tokenizer, f"{name}_token_id", getattr(self.tokenizer, f"{name}_id", None))

    def _check_options(self) -> None:
        owner = self.model_parallel or ("a custom criterion or compute_loss" if self._custom_loss else None)
        for name in ("label_smoothing", "neftune"):
            if owner and getattr(self.settings, name):
                raise UserError(
                    f"{name} is part of this trainer's own loss, which is not used with {owner}. Remove it."
                )
        if owner and getattr(self.args, "accuracy_unit", "token") != "token":
            raise UserError(f"accuracy_unit needs each step's predictions, which {owner} does not give. Remove it.")
        if self.do_generation and self.args.pipeline_parallel_degree > 1:
            raise UserError("Generation does not run under pipeline parallelism. Turn eval_with_do_generation off.")

    def unsupported_reason(self) -> str | None:
        return "the loss is a custom one" if self._custom_loss else unsupported_reason(self.model)

    def count(self, batch: Mapping[str, Any]) -> Totals:
        if "input_ids" not in batch or "labels" not in batch:
            raise UserError(
                f"A batch needs input_ids and labels, and this one has: {', '.join(batch)}. Check the collator."
            )
        ids, labels = as_array(batch["input_ids"]), as_array(batch["labels"])
        if ids.ndim != 2 or ids.shape != labels.shape:
            raise UserError(
                f"input_ids is {list(ids.shape)} and labels is {list(labels.shape)}. Both must be [rows, length], with "
                "the label at position t holding token t + 1, or -100."
            )
        real, targets = real_positions(batch), labels[labels != IGNORE_INDEX]
        for name, values in (("input_ids", ids[real]), ("labels", targets)):
            if values.size and self._vocabulary and not 0 <= values.min() <= values.max() < self._vocabulary:
                raise UserError(
                    f"{name} holds ids from {values.min()} to {values.max()}, and the model has {self._vocabulary} "
                    "tokens. Use the model's own tokenizer, and -100 for labels that are not trained."
                )
        length = ids.shape[1] if batch.get("position_ids") is None else as_array(batch["position_ids"]).max() + 1
        if self._context and length > self._context:
            raise UserError(f"A row has {length} positions, and the model has {self._context}. Cut the rows shorter.")
        return Totals(rows=len(ids), real_tokens=int(real.sum()), supervised=targets.size)

    def model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return paths.stock_inputs(batch)

    def _run(self, batch: Mapping[str, Any], options: paths.ForwardOptions) -> tuple[Totals, np.ndarray]:
        options = replace(
            options,
            dtype=self._dtype(),
            autocast=self.autocast_smart_context_manager,
            sequence_group=self.sequence_group,
        )
        if self._fast:
            try:
                return paths.run_fast(self.model, batch, options)
            except NotPackable as reason:
                notice(f"Batches with {reason} take the stock path.")
        return paths.run_stock(self.model_wrapped if self.model_parallel else self.model, batch, options)

    def _judged(self, batch: Mapping[str, Any], totals: Totals, best: np.ndarray) -> Totals:
        """The sums, with the accuracy's counts in the unit that was asked for."""
        if getattr(self.args, "accuracy_unit", "token") == "token":
            return totals
        if getattr(self.model.config, "is_encoder_decoder", False):
            batch = dict.fromkeys(("input_ids", "labels"), self.model_inputs(batch)["labels"])
        right = right_rows(batch, best)
        return replace(totals, judged=len(right), correct=int(right.sum()))

    def _custom_sums(self, batch: Mapping[str, Any], scale: float | None) -> Totals:
        """A custom loss is taken to be the mean over the batch's supervised tokens."""
        if not (supervised := self.count(batch).supervised):
            return Totals()
        with self.autocast_smart_context_manager():
            total = self.compute_loss(self.model, self.model_inputs(batch)).mean() * supervised
        if scale is not None:
            self.clock.switch("backward")
            (total * scale).backward()
        return Totals(objective=float(total), nll=float(total), padded_tokens=int((~real_positions(batch)).sum()))

    def run_batch(self, batch: Mapping[str, Any], scale: float) -> Totals:
        if self._custom_loss:
            return self._custom_sums(batch, scale)
        noise = self.settings.neftune_noise_alpha if self.settings.neftune else 0.0
        options = paths.ForwardOptions(
            scale, self.settings.label_smoothing, noise, self.args.recompute, clock=self.clock
        )
        return self._judged(batch, *self._run(batch, options))

    def _teacher_forced(self, batch: Mapping[str, Any], predict: bool) -> tuple[Totals, np.ndarray]:
        counts = self.count(batch)
        totals, best = self._run(batch, paths.ForwardOptions(predict=predict))
        totals = self._judged(batch, totals, best)
        if self._custom_loss:
            custom = self._custom_sums(batch, None)
            totals = replace(totals, objective=custom.objective, nll=custom.nll)
        return counts + totals, best

    def _prompts_and_references(self, batch: Mapping[str, Any]) -> tuple[list[list[int]], list[list[int]]]:
        ids = as_array(batch["input_ids"])
        real = ids != self._pad_id if batch.get("attention_mask") is None else real_positions(batch)
        references = []
        for row in as_array(batch["labels"]) if batch.get("labels") is not None else ids[:, :0]:
            row = row[row != IGNORE_INDEX]
            ended = len(row) and row[-1] == self._pad_id and self._pad_id in self._eos_ids  # EOS, though it also pads
            references.append([*row[row != self._pad_id].tolist(), *([self._pad_id] if ended else [])])
        return [row[kept].tolist() for row, kept in zip(ids, real, strict=True)], references

    def _generate(self, prompts: Sequence[Sequence[int]], stop_ids: Sequence[int]) -> list[list[int]]:
        with self.autocast_smart_context_manager():
            settings = replace(self.settings, fast_path=self._fast)
            return Generator(self.model, settings, self.args.seed, self._dtype()).write(prompts, stop_ids)

    @paddle.no_grad()
    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        """(loss, predictions, labels), in one of three modes.

        Loss only: the last two are None. Teacher forcing: the likeliest next ids, as [rows, length, 1]. Generation:
        the new ids, and the references without pad ids, both padded with -100.
        """
        if self.args.pipeline_parallel_degree > 1:
            return super().prediction_step(*pipeline_evaluation(self, inputs), True, ignore_keys)
        if not self._announced:
            self._choose_path()
        if self.model.training:
            self.model.eval()
        batch, predictions = dict(inputs), None
        examples, stop_ids = batch.pop(PROMPTS, (None, self._eos_ids))
        if self.do_generation and examples is None:
            prompts, references = self._prompts_and_references(batch)
            rows = zip(prompts, references, strict=True)
            batch = Collator(self._pad_id)([_joined(prompt, reference) for prompt, reference in rows])
        elif self.do_generation:
            prompts, references = examples, [row[row != IGNORE_INDEX].tolist() for row in as_array(batch["labels"])]
        totals, best = self._teacher_forced(batch, predict=not (prediction_loss_only or self.do_generation))
        loss = paddle.to_tensor(totals.loss) if totals.supervised else None
        if prediction_loss_only:
            return Prediction.of(totals, loss)
        if self.do_generation:
            predictions = padded(self._generate(prompts, stop_ids), IGNORE_INDEX)
            labels = padded([[token for token in row if token != self._pad_id] for row in references], IGNORE_INDEX)
        else:
            labels = as_array(batch["labels"])
            predictions = np.full((*labels.shape, 1), self._pad_id, dtype=np.int64)
            predictions[real_positions(batch), 0] = best
        return Prediction.of(totals, loss, paddle.to_tensor(predictions), paddle.to_tensor(labels))

    def make_scorer(self, dataset: Any) -> Scorer | None:
        return TextScorer(self.settings, dataset) if self.do_generation and self.tokenizer is not None else None

    def record_file(self, prefix: str) -> Path:
        return text_file(self.output_dir, prefix)

    def evaluate_batch(
        self, dataset: Any, numbers: Sequence[int], inputs: Mapping[str, Any], keep: bool
    ) -> tuple[Prediction, list[Record]]:
        if not self.do_generation or self.args.prediction_loss_only:
            return super().evaluate_batch(dataset, numbers, inputs, keep)
        if hasattr(dataset, "example"):
            examples = [dataset.example(number) for number in numbers or range(len(inputs["input_ids"]))]
            inputs = {**inputs, PROMPTS: ([example.prompt_ids for example in examples], dataset.stop_ids)}
        elif self.tokenizer is not None:
            rows = zip(*self._prompts_and_references(inputs), strict=True)
            examples = [Example(ids, decode(self.tokenizer, ids), decode(self.tokenizer, tgt)) for ids, tgt in rows]
        prediction = self.predict_batch(inputs, loss_only=False)
        if self.tokenizer is None:
            return prediction, []
        stop_ids, records = set(getattr(dataset, "stop_ids", self._eos_ids)), []
        for example, ids in zip(examples, as_array(prediction[1]).tolist(), strict=True):
            records.append(text_record(example, decode(self.tokenizer, (i for i in ids if i not in stop_ids))))
        return prediction, records


def _joined(prompt: list[int], reference: list[int]) -> dict[str, list[int]]:
    """A teacher-forced row, trained on the reference alone."""
    if not prompt:
        raise UserError("An evaluation row has an empty prompt, so there is nothing to generate from. Remove the row.")
    labels = [IGNORE_INDEX] * (len(prompt) - 1) + (reference or [IGNORE_INDEX])
    return {"input_ids": (prompt + reference)[: len(labels)], "labels": labels}
