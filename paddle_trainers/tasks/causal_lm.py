"""Next-token prediction. Labels are already shifted: position t holds token t + 1, or -100."""

import numpy as np

from paddle_trainers.data.batching.batches import (
    IGNORE_INDEX,
    Batch,
    Collator,
    as_array,
    check_ids,
    check_length,
    check_shifted,
    padded,
    real_positions,
)
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import context_length
from paddle_trainers.models.families import family_of
from paddle_trainers.runners import causal_lm
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.tasks.base import Prediction, TaskContext
from paddle_trainers.tasks.language_model import LanguageModelTask, Prompts, TokenRows
from paddle_trainers.tasks.text_outputs import special_id
from paddle_trainers.totals import Totals


class CausalLMTask(LanguageModelTask):
    name = "causal_lm"
    lr_decay_ratio = 0.1

    def __init__(self, context: TaskContext) -> None:
        config = getattr(context.model, "config", None)
        if isinstance(context.model, TaskModel):
            raise UserError("The model has a task's head, and writes no text. Set task, or in Python use TaskTrainer.")
        if family_of(config).is_encoder_decoder:
            raise UserError("The model is an encoder-decoder. Give it to Seq2SeqTrainer.")
        source = config if context.tokenizer is None else context.tokenizer
        super().__init__(context, special_id(source, "eos"), special_id(source, "pad"))
        self.vocab_size = getattr(config, "vocab_size", None)
        self.max_positions = context_length(vars(config)) if config else None

    def make_collator(self) -> Collator:
        return Collator(self.pad_id)

    def count(self, batch: Batch) -> Totals:
        if "input_ids" not in batch or "labels" not in batch:
            raise UserError(
                f"A batch needs input_ids and labels, and this one has: {', '.join(batch)}. Check the collator."
            )
        ids = as_array(batch["input_ids"])
        labels = as_array(batch["labels"])
        if ids.ndim != 2 or ids.shape != labels.shape:
            raise UserError(
                f"input_ids is {list(ids.shape)} and labels is {list(labels.shape)}. Both must be [rows, length], with "
                "the label at position t holding token t + 1, or -100."
            )
        if not self.context.custom_loss:  # which may shift them itself
            check_shifted(ids, labels)
        real = real_positions(batch)
        supervised = labels[labels != IGNORE_INDEX]
        check_ids("input_ids", ids[real], self.vocab_size)
        check_ids("labels", supervised, self.vocab_size)
        positions = batch.get("position_ids")
        length = ids.shape[1] if positions is None else as_array(positions).max() + 1
        check_length(length, self.max_positions)
        return Totals(rows=len(ids), real_tokens=int(real.sum()), supervised=supervised.size)

    def run_model(self, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
        return causal_lm.run(self.context.split_model or self.model, batch, options)

    def targets(self, batch: Batch) -> Batch:
        return batch

    def prompts_and_references(self, batch: Batch) -> tuple[TokenRows, TokenRows]:
        """Such a batch has the prompts alone in `input_ids`, and the references alone in `labels`."""
        ids = as_array(batch["input_ids"])
        real = ids != self.pad_id if batch.get("attention_mask") is None else real_positions(batch)
        prompts = [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
        if batch.get("labels") is None:
            return prompts, [[] for _ in prompts]
        return prompts, [self._reference(row) for row in as_array(batch["labels"])]

    def _reference(self, labels: np.ndarray) -> list[int]:
        """A row's labels without padding. Where EOS also pads, a final one is kept."""
        labels = labels[labels != IGNORE_INDEX]
        reference = labels[labels != self.pad_id].tolist()
        if len(labels) and labels[-1] == self.pad_id and self.pad_id in self.eos_ids:
            reference.append(self.pad_id)
        return reference

    def predict_text(
        self, batch: Batch, prompts: Prompts | None, options: ForwardOptions, *, loss_only: bool
    ) -> Prediction:
        """The new ids, and the references without pad ids, both padded with -100."""
        if prompts is None:
            prompt_ids, references = self.prompts_and_references(batch)
            prompts = Prompts(prompt_ids, self.eos_ids)
            batch = self.make_collator()(list(map(_teacher_forced_row, prompt_ids, references)))
        else:
            references = [row[row != IGNORE_INDEX].tolist() for row in as_array(batch["labels"])]
        totals, _ = self.teacher_force(batch, options)
        if loss_only:
            return Prediction.of(totals)
        generated = self.generate(prompts, options)
        labels = [[token for token in reference if token != self.pad_id] for reference in references]
        return Prediction.of(totals, padded(generated, IGNORE_INDEX), padded(labels, IGNORE_INDEX))


def _teacher_forced_row(prompt: list[int], reference: list[int]) -> dict[str, list[int]]:
    """The two joined, with labels on the reference alone."""
    if not prompt:
        raise UserError("An evaluation row has an empty prompt, so there is nothing to generate from. Remove the row.")
    labels = [IGNORE_INDEX] * (len(prompt) - 1) + (reference or [IGNORE_INDEX])
    return {"input_ids": (prompt + reference)[: len(labels)], "labels": labels}
