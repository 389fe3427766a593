"""Joins a model, its decoder and the search that the settings ask for."""

from collections.abc import Collection
from typing import Any

from paddle_trainers.generation.decoders import Decoder, FastDecoder, Prompts, StockDecoder
from paddle_trainers.generation.search import Search, generate
from paddle_trainers.models.config import context_length
from paddle_trainers.models.llama_layers import obstacle


class Writer:
    """`settings` are TrainerSettings. `dtype` is that of mixed precision, if any."""

    def __init__(self, model: Any, settings: Any, seed: int, dtype: str | None = None) -> None:
        self.model, self.settings, self.seed, self.dtype = model, settings, seed, dtype
        self.fast = settings.fast_path and obstacle(model) is None

    def decoder(self) -> Decoder:
        return FastDecoder(self.model, self.dtype) if self.fast else StockDecoder(self.model)

    def write(self, prompts: Prompts, stop_ids: Collection[int]) -> list[list[int]]:
        """Each prompt's new tokens, with the token that stopped it if one did."""
        s, context = self.settings, context_length(vars(self.model.config))
        return generate(
            self.decoder(), prompts, Search(s.tgt_length, stop_ids, context, s.top_k, s.top_p, s.temperature, self.seed)
        )
