"""The trainer for encoder-decoder models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Collator, padded
from paddle_trainers.data.batching.seq2seq import Seq2SeqCollator, Seq2SeqTokens
from paddle_trainers.data.batching.unpadded import NotPackable
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.config import decoder_start_id
from paddle_trainers.runners import causal_lm as paths
from paddle_trainers.runners import seq2seq as seq2seq_paths
from paddle_trainers.runners import seq2seq_layers
from paddle_trainers.totals import Totals
from paddle_trainers.trainers.evaluation import Prediction
from paddle_trainers.trainers.llama import PROMPTS, LlamaTrainer


def check_seq2seq_arguments(args: Any) -> None:
    """Refuses what only a causal language model can do."""
    off = {"neftune": False, "use_flash_attention": False, "sequence_parallel_size": 1}
    refused = [f"{name}={getattr(args, name)}" for name, value in off.items() if getattr(args, name, value) != value]
    if setting := next(iter(refused), args and model_parallel_mode(args)):
        raise UserError(f"{setting} is for causal language models, and this is an encoder-decoder. Remove it.")


class Seq2SeqTrainer(LlamaTrainer):
    """Takes `config` and `data_args`, then the keyword arguments of PaddleNLP's Trainer. Labels are not shifted.

    `config` names the pad and EOS tokens, if not the model's own. `data_args` may carry `val_max_target_length`,
    `eval_beams` and `ignore_pad_token_for_loss`, which win over `args`. With `args.predict_with_generate`, evaluation
    also writes text.
    """

    default_decay_ratio = 0.0
    takes_encoder_decoders = True

    def __init__(self, config: Any = None, data_args: Any = None, **trainer_kwargs: Any) -> None:
        if isinstance(config, paddle.nn.Layer):
            raise UserError("Seq2SeqTrainer's first argument is config. Pass the model by name: model=model.")
        args, model = trainer_kwargs.get("args"), trainer_kwargs.get("model")
        self.model_config, self.data_args = config or getattr(model, "config", None), data_args
        if model is not None and not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise UserError(f"A {type(model).__name__} is no encoder-decoder. Give Seq2SeqTrainer a T5 or a BART.")
        check_seq2seq_arguments(args)
        generates = any(getattr(args, name, False) for name in ("predict_with_generate", "eval_with_do_generation"))
        super().__init__(generates, **trainer_kwargs)
        self._take_data_args()
        eos, pad = self._special_id("eos"), self._special_id("pad")
        self._eos_ids = [int(token) for token in np.ravel([] if eos is None else eos)]
        if pad is None and not self._eos_ids:
            raise UserError(
                "Neither the model's config nor the tokenizer names a pad token or an EOS token, so padding cannot be "
                "told from text. Set pad_token_id or eos_token_id in the config."
            )
        self._pad_id = self._eos_ids[0] if pad is None else pad
        self.prediction_fill = self._pad_id if generates else IGNORE_INDEX
        self._tokens = Seq2SeqTokens(decoder_start_id(self.model.config), self._pad_id, self._pad_id in self._eos_ids)
        if trainer_kwargs.get("data_collator") is None:
            fill = IGNORE_INDEX if self.ignore_padding else self._pad_id
            self.data_collator = Seq2SeqCollator(Collator(self._pad_id), fill)

    def _take_data_args(self) -> None:
        names = {"val_max_target_length": "tgt_length", "eval_beams": "num_beams"}
        for alias, name in names.items():
            if (value := getattr(self.data_args, alias, None)) is not None:
                self.settings = replace(self.settings, **{alias: value, name: value})
        self.settings.check_trainer_settings()
        from_args = getattr(self.args, "ignore_pad_token_for_loss", True)
        self.ignore_padding = bool(getattr(self.data_args, "ignore_pad_token_for_loss", from_args))

    def _special_id(self, name: str) -> int | None:
        token = getattr(self.model_config, f"{name}_token_id", None)
        return super()._special_id(name) if token is None else token

    def unsupported_reason(self) -> str | None:
        return super().unsupported_reason() if self._custom_loss else seq2seq_layers.unsupported_reason(self.model)

    def _complete(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return self._tokens.complete(batch, self.ignore_padding)

    def count(self, batch: Mapping[str, Any]) -> Totals:
        batch = self._complete(batch)
        labels, sources, targets = batch["labels"], batch["attention_mask"] > 0, seq2seq_paths.target_positions(batch)
        ids = {"input_ids": batch["input_ids"][sources], "labels": labels[labels != IGNORE_INDEX]}
        for name, values in {**ids, "decoder_input_ids": batch["decoder_input_ids"][targets]}.items():
            if values.size and not 0 <= values.min() <= values.max() < self.model.config.vocab_size:
                raise UserError(
                    f"{name} holds ids from {values.min()} to {values.max()}, and the model has {self._vocabulary} "
                    "tokens. Use the model's own tokenizer, and -100 for labels that are not trained."
                )
        if self._context and (length := max(sources.shape[1], labels.shape[1])) > self._context:
            raise UserError(f"A row has {length} positions, and the model has {self._context}. Cut the rows shorter.")
        return Totals(rows=len(labels), real_tokens=int(sources.sum() + targets.sum()), supervised=ids["labels"].size)

    def model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return paths.stock_inputs(self._complete(batch))

    def _run(self, batch: Mapping[str, Any], options: paths.ForwardOptions) -> tuple[Totals, np.ndarray]:
        batch = self._complete(batch)
        options = replace(options, dtype=self._dtype(), autocast=self.autocast_smart_context_manager)
        if self._fast:
            try:
                return seq2seq_paths.run_fast(self.model, batch, options)
            except NotPackable as reason:
                notice(f"Batches with {reason} take the stock path.")
        if options.recompute:  # PaddleNLP's own fails on a CPU, and gives no gradient above a frozen embedding
            raise UserError(
                "recompute needs the fast path for an encoder-decoder, and this batch cannot take it. Turn it off."
            )
        return seq2seq_paths.run_stock(self.model, batch, options)

    def _prompts_and_references(self, batch: Mapping[str, Any]) -> tuple[list[list[int]], list[list[int]]]:
        batch = self._tokens.complete(batch, ignore_padding=True)
        sources = [
            row[kept > 0].tolist() for row, kept in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]
        return sources, [row[row != IGNORE_INDEX].tolist() for row in batch["labels"]]

    def _at_full_length(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        return padded(rows, self._pad_id, max(self.settings.tgt_length, *map(len, rows)))

    @paddle.no_grad()
    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        """(loss, predictions, labels), in one of three modes.

        Loss only: the last two are None. Teacher forcing: the likeliest ids, as [rows, length, 1], and the labels with
        -100 for padding. Generation: the new ids and the labels, both padded to tgt_length with the pad id.
        """
        if not self._announced:
            self._choose_path()
        if self.model.training:
            self.model.eval()
        batch = dict(inputs)
        stop_ids = batch.pop(PROMPTS, (None, self._eos_ids))[1]
        totals, best = self._teacher_forced(batch, predict=not (prediction_loss_only or self.do_generation))
        loss = paddle.to_tensor(totals.loss) if totals.supervised else None
        if prediction_loss_only:
            return Prediction.of(totals, loss)
        if self.do_generation:
            sources, references = self._prompts_and_references(batch)
            predictions, labels = map(self._at_full_length, (self._generate(sources, stop_ids), references))
        else:
            labels = self._complete(batch)["labels"]
            predictions = np.full((*labels.shape, 1), self._pad_id, dtype=np.int64)
            predictions[seq2seq_paths.target_positions({"labels": labels}), 0] = best
        return Prediction.of(totals, loss, paddle.to_tensor(predictions), paddle.to_tensor(labels))
