"""The causal language model that `DecoderOptions` describe, in plain Paddle and with PaddleNLP's interface.

This `forward` is the stock path. The fast path runs the same parameters through the kernels.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, as_array, visible
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels import reference
from paddle_trainers.models.decoder.layers import (
    DecoderLayer,
    KeysAndValues,
    LMHead,
    Norm,
    PassInputs,
    weight_attributes,
)
from paddle_trainers.models.decoder.options import DecoderOptions

# isort: split
from paddle.distributed.fleet.utils import recompute
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

Tensor: TypeAlias = paddle.Tensor


class DecoderConfig(PretrainedConfig):
    """Holds a family's settings, under the keys of transformers. One class serves every `model_type`."""

    def to_dict(self, saving_file: bool = False) -> dict[str, Any]:
        return {**super().to_dict(saving_file), "model_type": self.model_type}


class DecoderModel(PretrainedModel):
    """The layers, without a head."""

    config_class = DecoderConfig

    def __init__(self, config: DecoderConfig, options: DecoderOptions) -> None:
        super().__init__(config)
        self.base_model_prefix = config.model_type
        self.options = options
        self.enable_recompute = False  # PaddleNLP's Trainer sets it
        table = partial(nn.Embedding, embedding_dim=options.hidden_size, weight_attr=weight_attributes(config))
        self.embed_tokens = table(options.vocab_size)
        self.embed_positions = table(options.learned_positions) if options.learned_positions else None
        self.layers = nn.LayerList([DecoderLayer(config, options, number) for number in range(options.num_layers)])
        self.norm = Norm(options, options.hidden_size)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embed_tokens = value

    def forward(
        self,
        input_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool = False,
        past_key_values: Sequence[KeysAndValues] | None = None,
        return_dict: bool = False,
    ) -> BaseModelOutputWithPast | tuple[Tensor, ...]:
        """`attention_mask` is [rows, keys], or has an axis of queries too. `inputs_embeds` are not yet scaled."""
        options = self.options
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        inputs = PassInputs(x.shape[:2], position_ids, attention_mask, past_key_values, use_cache)
        x = x * options.embedding_scale
        if self.embed_positions is not None:
            x = x + self.embed_positions(paddle.to_tensor(inputs.positions))
        x = nn.functional.dropout(x, options.embedding_dropout, training=self.training)

        recomputes = self.enable_recompute and self.training and not x.stop_gradient and not use_cache
        for layer in self.layers:
            x = recompute(layer, x, inputs) if recomputes else layer(x, inputs)
        outputs = BaseModelOutputWithPast(last_hidden_state=self.norm(x), past_key_values=inputs.new_cache)
        return outputs if return_dict else outputs.to_tuple()


class DecoderForCausalLM(PretrainedModel):
    """The layers are the attribute that has the name of the config's `model_type`, as in PaddleNLP's models."""

    config_class = DecoderConfig

    def __init__(self, config: DecoderConfig, options: DecoderOptions) -> None:
        super().__init__(config)
        self.base_model_prefix = config.model_type
        backbone = self.add_sublayer(self.base_model_prefix, DecoderModel(config, options))
        self.lm_head = LMHead(config, options, backbone.embed_tokens.weight if config.tie_word_embeddings else None)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.base_model.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.base_model.embed_tokens = value

    def forward(
        self,
        input_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool = False,
        past_key_values: Sequence[KeysAndValues] | None = None,
        return_dict: bool = False,
    ) -> CausalLMOutputWithPast | tuple[Tensor, ...]:
        """The loss if there are `labels`, which are already shifted; the logits; and the cache with `use_cache`."""
        states = self.base_model(
            input_ids, position_ids, attention_mask, inputs_embeds, use_cache, past_key_values, return_dict=True
        )
        logits = self.lm_head(states.last_hidden_state)
        loss = None if labels is None else _mean_loss(logits, as_array(labels).ravel())
        outputs = CausalLMOutputWithPast(loss=loss, logits=logits, past_key_values=states.past_key_values)
        return outputs if return_dict else outputs.to_tuple()

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Sequence[KeysAndValues] | None = None,
        **_: object,
    ) -> dict[str, Any]:
        """For PaddleNLP's own `generate`."""
        rows, length = input_ids.shape
        real = np.ones((rows, length), bool)
        if attention_mask is not None:
            real = visible(attention_mask).reshape(rows, -1, length)[:, -1]
        positions = (real.cumsum(axis=1) - 1).clip(0)
        first_new = 0 if past_key_values is None else length - 1
        return {
            "input_ids": input_ids[:, first_new:],
            "position_ids": paddle.to_tensor(positions[:, first_new:]),
            "attention_mask": attention_mask,
            "past_key_values": past_key_values,
            "use_cache": True,
        }


def _mean_loss(logits: Tensor, labels: np.ndarray) -> Tensor:
    supervised = labels != IGNORE_INDEX
    targets = paddle.to_tensor(labels.clip(0), dtype="int64")
    losses = reference.token_losses(logits.flatten(0, 1), targets, smoothing=0.0).nll
    return (losses * paddle.to_tensor(supervised, dtype="float32")).sum() / max(int(supervised.sum()), 1)
