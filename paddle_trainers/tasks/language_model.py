"""What causal language models and encoder-decoders share: a loss on each token, and text that is scored."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from paddle_trainers import sums
from paddle_trainers.config.inherited import model_parallel_mode, sharding_options
from paddle_trainers.data.batching.batches import Batch, as_array, real_positions
from paddle_trainers.data.batching.loaders import Dataset
from paddle_trainers.data.batching.row_accuracy import right_rows
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.text.example import Example
from paddle_trainers.errors import UserError
from paddle_trainers.generation.generator import Generator
from paddle_trainers.parallel.ranks import any_rank
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.stock import plain_attention
from paddle_trainers.tasks.base import Prediction, PredictionStep, Task, TaskContext
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.tasks.text_outputs import TextScorer, decode, text_record
from paddle_trainers.totals import Totals

TokenRows = list[list[int]]
PROMPTS = "prompts"  # the key of a batch's Prompts


@dataclass
class Prompts:
    """Travels in a batch of our own data, whose `input_ids` are teacher-forced, and tells generation what to do."""

    ids: TokenRows
    stop_ids: Sequence[int]


class LanguageModelTask(Task):
    """The loss is the cross-entropy of each label, averaged over all supervised tokens of a step."""

    has_perplexity = True

    def __init__(self, context: TaskContext, eos_id: int | Sequence[int] | None, pad_id: int | None) -> None:
        super().__init__(context)
        self.eos_ids = [] if eos_id is None else [int(token) for token in np.ravel(eos_id)]
        self.pad_id = next(iter(self.eos_ids), 0) if pad_id is None else pad_id
        self._check_loss_settings()

    @abstractmethod
    def run_model(self, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
        """The batch's sums and the likeliest tokens, from the runner."""

    @abstractmethod
    def targets(self, batch: Batch) -> Batch:
        """The part of the batch that the model predicts, with a label at each of its positions."""

    @abstractmethod
    def prompts_and_references(self, batch: Batch) -> tuple[TokenRows, TokenRows]:
        """The rows of a batch that a user made for generation, without their padding."""

    @abstractmethod
    def predict_text(
        self, batch: Batch, prompts: Prompts | None, options: ForwardOptions, *, loss_only: bool
    ) -> Prediction:
        """As `predict`, where the predictions are generated."""

    def _check_loss_settings(self) -> None:
        is_pipeline = self.args.pipeline_parallel_degree > 1
        mode = model_parallel_mode(self.args)
        custom = "a custom criterion or compute_loss" if self.context.custom_loss else None
        if custom and is_pipeline:
            raise UserError(f"A pipeline does not run {custom}. Remove it, or split the model in another way.")
        for name, obstacle in {"label_smoothing": custom, "neftune": custom or mode}.items():
            if obstacle and getattr(self.settings, name):
                raise UserError(f"{name} is part of this trainer's own pass, which {obstacle} replaces. Remove it.")
        if self.settings.accuracy_unit != "token" and (custom or is_pipeline):
            raise UserError(
                f"accuracy_unit needs each step's predictions, which {custom or mode} does not give. Remove it."
            )

    def set_generation(self, generates: bool) -> None:
        if generates and self.args.pipeline_parallel_degree > 1:
            raise UserError("Generation does not run under pipeline parallelism. Turn eval_with_do_generation off.")
        if generates and self.args.sequence_parallel:
            raise UserError("Generation does not run with sequence_parallel. Turn eval_with_do_generation off.")
        self.generates = generates

    def usable_dataset(self, dataset: Dataset, purpose: str) -> Dataset:
        if not (self.generates and purpose != "training" and isinstance(dataset, TokenDataset)):
            return dataset
        if dataset.store.facts["text"]:
            raise UserError(f"The data for {purpose} is plain text, with no prompts. Turn generation off.")
        if dataset.preparation and dataset.preparation.split == "train":
            raise UserError("A training set keeps no prompts to generate from. Pass its rows or its file instead.")
        return dataset

    # The loss

    def run_batch(self, batch: Batch, options: ForwardOptions) -> Totals:
        if self.context.custom_loss:
            return self._run_custom_loss(batch, options)
        noise = self.settings.neftune_noise_alpha if self.settings.neftune else 0.0
        judges_rows = self.settings.accuracy_unit != "token"
        options = replace(options, smoothing=self.settings.label_smoothing, noise=noise, read_likeliest=judges_rows)
        totals, likeliest = self.run_model(batch, options)
        return self._with_accuracy(batch, totals, likeliest)

    def _run_custom_loss(self, batch: Batch, options: ForwardOptions) -> Totals:
        assert self.context.custom_loss is not None
        supervised = self.count(batch).supervised
        if not supervised and self.context.split_model is None:  # in a split model, other ranks wait for this pass
            return Totals()
        model = self.context.split_model or self.model
        with plain_attention(self.model):  # the loss is given the batch's mask as it is
            with options.autocast():
                total = self.context.custom_loss(model, self.model_inputs(batch)).astype("float32").mean() * supervised
            if options.scale is not None:
                options.clock.switch("backward")
                (total * options.scale).backward()
        padding = int((~real_positions(batch)).sum())
        loss = sums.total(total) if supervised else 0.0
        return Totals(objective=loss, nll=loss, padded_tokens=padding)

    def _with_accuracy(self, batch: Batch, totals: Totals, likeliest: np.ndarray) -> Totals:
        """The sums, with the accuracy's counts in the unit that was asked for."""
        if self.settings.accuracy_unit == "token":
            return totals
        right = right_rows(self.targets(batch), likeliest)
        return replace(totals, judged=len(right), correct=int(right.sum()))

    # Predictions

    def teacher_force(self, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
        """The counts and sums of an evaluation batch, and the likeliest tokens."""
        counts = self.count(batch)
        totals, likeliest = self.run_model(batch, options)
        totals = self._with_accuracy(batch, totals, likeliest)
        if self.context.custom_loss:
            custom = self._run_custom_loss(batch, options)
            totals = replace(totals, objective=custom.objective, nll=custom.nll)
        return counts + totals, likeliest

    def predict(self, batch: Batch, options: ForwardOptions, *, loss_only: bool) -> Prediction:
        """Without generation, the predictions are the likeliest ids, as [rows, length, 1]."""
        batch = dict(batch)
        prompts = batch.pop(PROMPTS, None)
        if self.generates:
            return self.predict_text(batch, prompts, options, loss_only=loss_only)
        totals, likeliest = self.teacher_force(batch, replace(options, predict=not loss_only))
        if loss_only:
            return Prediction.of(totals)
        targets = self.targets(batch)
        labels = as_array(targets["labels"])
        predictions = np.full((*labels.shape, 1), self.pad_id, dtype=np.int64)
        predictions[real_positions(targets), 0] = likeliest
        return Prediction.of(totals, predictions, labels)

    def generate(self, prompts: Prompts, options: ForwardOptions) -> TokenRows:
        lockstep = any_rank if "stage3" in sharding_options(self.args) else None  # each pass gathers the weights
        generator = Generator(
            self.model, self.settings, self.args.seed, options.dtype, path=self.context.path, any_rank=lockstep
        )
        with options.autocast():
            return generator.generate(prompts.ids, prompts.stop_ids)

    # Text and its scores

    def evaluate_batch(
        self, dataset: Dataset, row_numbers: Sequence[int], batch: Batch, step: PredictionStep, *, loss_only: bool
    ) -> tuple[Prediction, list[OutputRecord]]:
        if not self.generates:
            return step(batch, loss_only=loss_only), []
        stop_ids = getattr(dataset, "stop_ids", self.eos_ids)
        examples = self._examples(dataset, row_numbers, batch)
        if hasattr(dataset, "example"):
            batch = {**batch, PROMPTS: Prompts([example.prompt_ids for example in examples], stop_ids)}
        prediction = step(batch, loss_only=self.args.prediction_loss_only)
        tokenizer = self.context.tokenizer
        if tokenizer is None or self.args.prediction_loss_only:
            return prediction, []
        records = []
        for example, ids in zip(examples, as_array(prediction[1]).tolist(), strict=True):
            text = decode(tokenizer, [token for token in ids if token not in stop_ids])
            records.append(text_record(example, text))
        return prediction, records

    def _examples(self, dataset: Dataset, row_numbers: Sequence[int], batch: Batch) -> list[Example]:
        """Our own data knows the text of its rows. Any other data's is decoded from the batch."""
        if hasattr(dataset, "example"):
            # A rank with no rows left still runs a batch if the model is split. Its result is dropped.
            return [dataset.example(number) for number in row_numbers or range(len(batch["input_ids"]))]
        tokenizer = self.context.tokenizer
        if tokenizer is None:
            return []
        prompts, references = self.prompts_and_references(batch)
        return [
            Example(prompt, decode(tokenizer, prompt), decode(tokenizer, reference))
            for prompt, reference in zip(prompts, references, strict=True)
        ]

    def make_scorer(self, dataset: Dataset) -> Scorer | None:
        if not self.generates or self.context.tokenizer is None:
            return None
        return TextScorer(self.settings, has_targets=getattr(dataset, "has_targets", True))

    def record_file_name(self, prefix: str) -> str:
        return "generated_output.json" if prefix == "eval" else super().record_file_name(prefix)
