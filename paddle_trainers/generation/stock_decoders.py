"""Decoding on the stock path: the model's own `forward`, with its own cache of keys and values."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from paddle_trainers.data.batching.batches import padded
from paddle_trainers.framework import paddle
from paddle_trainers.generation.decoders import Prompts, pick_rows
from paddle_trainers.runners.stock import plain_attention

# isort: split
from paddlenlp.transformers import MistralConfig

Tensor: TypeAlias = paddle.Tensor


def _padded_with_mask(prompts: Prompts, *, left: bool) -> tuple[np.ndarray, np.ndarray]:
    ones = [[1] * len(prompt) for prompt in prompts]
    return padded(prompts, 0, left=left), padded(ones, 0, left=left)


class StockDecoder:
    """Any causal language model. The prompts are padded on the left, and the positions skip the padding."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        self.model = model

    def start(self, prompts: Prompts, max_new_tokens: int, num_beams: int = 1) -> Tensor:
        ids, self.mask = _padded_with_mask(prompts, left=True)
        self.past_key_values = None
        return self._step(ids)

    def resume(self, prompt: Sequence[int], kept: int, max_new_tokens: int) -> Tensor:
        """For a model of one of our families, whose cache has the tokens along a known axis."""
        axis = 2 if isinstance(self.model.config, MistralConfig) else 1
        cut = partial(paddle.slice, axes=[axis], starts=[0], ends=[kept])
        self.past_key_values = paddle.utils.map_structure(cut, self.past_key_values)
        ids, self.mask = _padded_with_mask([prompt], left=True)
        return self._step(ids[:, kept:])

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        self.past_key_values = pick_rows(self.past_key_values, rows, len(self.mask))
        self.mask = np.pad(self.mask[rows], [(0, 0), (0, 1)], constant_values=1)
        return self._step(tokens[:, None])

    def _step(self, ids: np.ndarray) -> Tensor:
        positions = (self.mask.cumsum(axis=1) - 1).clip(0)
        parts = [ids, self.mask, positions[:, -ids.shape[1] :]]
        uploaded = paddle.to_tensor(np.concatenate(parts, axis=1))
        input_ids, attention_mask, position_ids = uploaded.split([part.shape[1] for part in parts], axis=1)
        with plain_attention(self.model):
            outputs = self.model(
                input_ids=input_ids,
                attention_mask=attention_mask,
                position_ids=position_ids,
                past_key_values=self.past_key_values,
                use_cache=True,
                return_dict=True,
            )
        self.past_key_values = outputs.past_key_values
        return outputs.logits[:, -1]


class StockSeq2SeqDecoder:
    """Any of PaddleNLP's encoder-decoders. The prompts are the sources, and each text follows `start_id`."""

    def __init__(self, model: paddle.nn.Layer, start_id: int) -> None:
        self.model = model
        self.start_id = start_id

    def start(self, prompts: Prompts, max_new_tokens: int, num_beams: int = 1) -> Tensor:
        ids, mask = _padded_with_mask(prompts, left=False)
        first_tokens = np.full(len(prompts), self.start_id, np.int64)
        return self._step(first_tokens, paddle.to_tensor(mask), input_ids=paddle.to_tensor(ids))

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        mask, encoder_states, cache = pick_rows(self.state, rows, len(self.state[0]))
        return self._step(tokens, mask, encoder_output=(encoder_states,), cache=cache)

    def _step(self, tokens: np.ndarray, mask: Tensor, **inputs: object) -> Tensor:
        ids = paddle.to_tensor(tokens[:, None])
        outputs = self.model(decoder_input_ids=ids, attention_mask=mask, use_cache=True, return_dict=True, **inputs)
        self.state = (mask, outputs.encoder_last_hidden_state, outputs.past_key_values)
        return outputs.logits[:, -1]
