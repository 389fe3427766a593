"""Joins a model, its decoder and the search that the settings ask for."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from paddle_trainers.generation.beams import beam_search
from paddle_trainers.generation.decoders import Decoder, FastDecoder, Prompts, StockDecoder
from paddle_trainers.generation.search import Search, generate
from paddle_trainers.generation.seq2seq_decoders import FastSeq2SeqDecoder, StockSeq2SeqDecoder
from paddle_trainers.models.config import context_length, decoder_start_id
from paddle_trainers.runners import llama_layers, seq2seq_layers


class Generator:
    """`settings` are TrainerSettings. `dtype` is that of mixed precision, if any."""

    def __init__(self, model: Any, settings: Any, seed: int, dtype: str | None = None) -> None:
        self.model, self.settings, self.seed, self.dtype = model, settings, seed, dtype
        self.config = model.config
        self.start_id = decoder_start_id(self.config) if getattr(self.config, "is_encoder_decoder", False) else None
        family = llama_layers if self.start_id is None else seq2seq_layers
        self.fast = settings.fast_path and family.unsupported_reason(model) is None

    def decoder(self) -> Decoder:
        if self.start_id is None:
            return FastDecoder(self.model, self.dtype) if self.fast else StockDecoder(self.model)
        if self.fast:
            return FastSeq2SeqDecoder(seq2seq_layers.layers_of(self.model, self.dtype), self.start_id)
        return StockSeq2SeqDecoder(self.model, self.start_id)

    def search(self, stop_ids: Collection[int]) -> Search:
        s, context = self.settings, context_length(vars(self.config))
        sampling = s.top_k, s.top_p, s.temperature, self.seed
        rules = s.num_beams, s.length_penalty, s.min_new_tokens, s.no_repeat_ngram_size
        search = Search(s.tgt_length, stop_ids, context, *sampling, *rules)
        if self.start_id is None:
            return search
        first, last = (getattr(self.config, f"forced_{end}_token_id", None) for end in ("bos", "eos"))
        return replace(search, start_id=self.start_id, forced_first=first, forced_last=last)

    def write(self, prompts: Prompts, stop_ids: Collection[int]) -> list[list[int]]:
        """Each prompt's new tokens, with the token that stopped it if one did."""
        run = beam_search if self.settings.num_beams > 1 else generate
        return run(self.decoder(), prompts, self.search(stop_ids))
