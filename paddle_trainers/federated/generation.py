"""Text from an ATCModel, through the decoder and the search that every encoder-decoder uses."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.federated.model import ATCModel
from paddle_trainers.federated.vocabulary import Vocabulary
from paddle_trainers.framework import paddle
from paddle_trainers.generation.fast_decoders import FastSeq2SeqDecoder
from paddle_trainers.generation.generator import run_search
from paddle_trainers.generation.search import Search
from paddle_trainers.runners.fast_model import FastEncoder

Tensor: TypeAlias = paddle.Tensor


class _ATCDecodingModel:
    """An ATCModel as the `DecodingModel` that generation takes."""

    def __init__(self, model: ATCModel) -> None:
        self.encoder = FastEncoder(model.encoder, model.precision).stack
        self.decoder = model.decoder.stack()
        self.head = model.decoder.head

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)


def generate_texts(
    model: ATCModel, vocabulary: Vocabulary, settings: GenerationSettings, sources: Iterable[np.ndarray]
) -> list[str]:
    """A text for each source's token ids. The model must be in evaluation mode."""
    search = Search.from_settings(
        settings, stop_ids=[vocabulary.end], context_length=vocabulary.positions, start_id=vocabulary.begin
    )
    decoder = FastSeq2SeqDecoder(_ATCDecodingModel(model), vocabulary.begin)
    outputs = run_search(decoder, [ids.tolist() for ids in sources], search)
    return [vocabulary.decode(ids) for ids in outputs]
