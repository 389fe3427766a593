"""From a source to a target, with an encoder-decoder. Labels are not shifted."""

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments
from paddlenlp.transformers import PretrainedConfig

from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.config.keys import keys_of
from paddle_trainers.config.task_names import refuse_keys_of_other_tasks
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Batch, Collator, check_ids, check_length, padded
from paddle_trainers.data.batching.seq2seq import Seq2SeqCollator, Seq2SeqTokens
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import context_length, decoder_start_id
from paddle_trainers.models.families import family_of
from paddle_trainers.runners import seq2seq
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.tasks.base import Prediction, TaskContext
from paddle_trainers.tasks.language_model import LanguageModelTask, Prompts, TokenRows
from paddle_trainers.tasks.text_outputs import special_id
from paddle_trainers.totals import Totals


def check_seq2seq_arguments(args: TrainingArguments) -> None:
    """Refuses what only a causal language model can do."""
    refuse_keys_of_other_tasks(args, keys_of(TrainerSettings).values(), "seq2seq")
    setting = "use_flash_attention" if getattr(args, "use_flash_attention", False) else model_parallel_mode(args)
    if setting:
        raise UserError(f"{setting} is for causal language models, and this is an encoder-decoder. Remove it.")


class Seq2SeqTask(LanguageModelTask):
    """`token_config` names the pad and EOS tokens, if not the model's own config."""

    name = "seq2seq"

    def __init__(self, context: TaskContext, token_config: PretrainedConfig | None = None) -> None:
        config = getattr(context.model, "config", None)
        if config is None or not family_of(config).is_encoder_decoder:
            name = type(context.model).__name__
            raise UserError(f"A {name} is no encoder-decoder. Give Seq2SeqTrainer a T5 or a BART.")
        sources = (token_config or config, context.tokenizer)
        eos_id = _first_id(sources, "eos")
        pad_id = _first_id(sources, "pad")
        if eos_id is None and pad_id is None:
            raise UserError(
                "Neither the model's config nor the tokenizer names a pad token or an EOS token, so padding cannot be "
                "told from text. Set pad_token_id or eos_token_id in the config."
            )
        super().__init__(context, eos_id, pad_id)
        self.tokens = Seq2SeqTokens(decoder_start_id(config), self.pad_id, self.pad_id in self.eos_ids)
        self.max_positions = context_length(vars(config))
        self.set_generation(self.settings.predict_with_generate)

    @property
    def prediction_fill(self) -> int:
        return self.pad_id if self.generates else IGNORE_INDEX

    def make_collator(self) -> Seq2SeqCollator:
        label_fill = IGNORE_INDEX if self.settings.ignore_pad_token_for_loss else self.pad_id
        return Seq2SeqCollator(Collator(self.pad_id), label_fill)

    def _complete(self, batch: Batch) -> Batch:
        return self.tokens.complete(batch, self.settings.ignore_pad_token_for_loss)

    def count(self, batch: Batch) -> Totals:
        batch = self._complete(batch)
        labels = batch["labels"]
        in_source = batch["attention_mask"] > 0
        in_target = seq2seq.target_positions(batch)
        supervised = labels[labels != IGNORE_INDEX]
        vocab_size = self.model.config.vocab_size
        check_ids("input_ids", batch["input_ids"][in_source], vocab_size)
        check_ids("labels", supervised, vocab_size)
        check_ids("decoder_input_ids", batch["decoder_input_ids"][in_target], vocab_size)
        check_length(max(in_source.shape[1], labels.shape[1]), self.max_positions)
        return Totals(rows=len(labels), real_tokens=int(in_source.sum() + in_target.sum()), supervised=supervised.size)

    def model_inputs(self, batch: Batch) -> dict[str, paddle.Tensor]:
        return super().model_inputs(self._complete(batch))

    def run_model(self, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
        return seq2seq.run(self.model, self._complete(batch), options)

    def targets(self, batch: Batch) -> Batch:
        labels = self._complete(batch)["labels"]
        return {"input_ids": labels, "labels": labels}

    def prompts_and_references(self, batch: Batch) -> tuple[TokenRows, TokenRows]:
        batch = self.tokens.complete(batch, ignore_padding=True)
        in_source = batch["attention_mask"] > 0
        sources = [row[kept].tolist() for row, kept in zip(batch["input_ids"], in_source, strict=True)]
        return sources, [row[row != IGNORE_INDEX].tolist() for row in batch["labels"]]

    def predict_text(
        self, batch: Batch, prompts: Prompts | None, options: ForwardOptions, *, loss_only: bool
    ) -> Prediction:
        """The new ids and the labels, both padded to tgt_length with the pad id."""
        totals, _ = self.teacher_force(batch, options)
        if loss_only:
            return Prediction.of(totals)
        sources, references = self.prompts_and_references(batch)
        stop_ids = prompts.stop_ids if prompts else self.eos_ids
        generated = self.generate(Prompts(sources, stop_ids), options)
        return Prediction.of(totals, self._at_full_length(generated), self._at_full_length(references))

    def _at_full_length(self, rows: TokenRows) -> np.ndarray:
        return padded(rows, self.pad_id, max(self.settings.tgt_length, *map(len, rows)))


def _first_id(sources: tuple[object, ...], name: str) -> int | None:
    ids = (special_id(source, name) for source in sources)
    return next((token for token in ids if token is not None), None)
