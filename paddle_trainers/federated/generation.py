"""Text from an ATCModel, through the decoders and the search of every encoder-decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.federated.model import ATCModel
from paddle_trainers.federated.vocabulary import Vocabulary
from paddle_trainers.framework import paddle
from paddle_trainers.generation.beams import beam_search
from paddle_trainers.generation.search import Search, generate
from paddle_trainers.generation.seq2seq_decoders import FastSeq2SeqDecoder
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.runners.encoder_layers import EncoderLayers
from paddle_trainers.runners.seq2seq_layers import Seq2SeqLayers


class _Encoding(EncoderLayers):
    def hidden(self, ids: np.ndarray, positions: np.ndarray, spans: Spans) -> paddle.Tensor:  # type: ignore[override]
        return super().hidden(self.embed(ids, 0 * ids, positions), spans)


@dataclass
class _Layers(Seq2SeqLayers):
    vocabulary_head: Any = None

    def logits(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return self.vocabulary_head(hidden)


def write(model: ATCModel, vocabulary: Vocabulary, settings: TrainerSettings, sources: Sequence[Any]) -> list[str]:
    """A text for each source's token ids. The model must be in evaluation mode."""
    stack, s = model.decoder.stack(), settings
    layers = _Layers(stack.ops, paddle.float32, cast(Any, _Encoding(model.encoder)), stack, [], 1, model.decoder.head)
    sampling, rules = (s.top_k, s.top_p, s.temperature, 0), (s.length_penalty, s.min_new_tokens, s.no_repeat_ngram_size)
    search = Search(
        s.tgt_length, [vocabulary.end], vocabulary.positions, *sampling, s.num_beams, *rules, vocabulary.begin
    )
    run = beam_search if s.num_beams > 1 else generate
    written = run(FastSeq2SeqDecoder(layers, vocabulary.begin), [list(ids) for ids in sources], search)
    return list(map(vocabulary.decode, written))
