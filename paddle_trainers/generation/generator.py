"""Joins a model, its decoder and the search that the settings ask for."""

from collections.abc import Collection
from dataclasses import replace

from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.framework import paddle
from paddle_trainers.generation.beams import beam_search
from paddle_trainers.generation.decoders import Decoder, FastDecoder, Prompts, StockDecoder
from paddle_trainers.generation.search import Search, generate
from paddle_trainers.generation.seq2seq_decoders import FastSeq2SeqDecoder, StockSeq2SeqDecoder
from paddle_trainers.models.config import context_length, decoder_start_id
from paddle_trainers.runners import seq2seq_layers
from paddle_trainers.runners.choice import ExecutionPath, choose_path


class Generator:
    """Generates from a causal language model or an encoder-decoder.

    `dtype` is that of mixed precision, if any. `path` is for a caller that has already chosen one.
    """

    def __init__(
        self,
        model: paddle.nn.Layer,
        settings: TrainerSettings,
        seed: int,
        dtype: str | None = None,
        *,
        path: ExecutionPath | None = None,
    ) -> None:
        self.model = model
        self.settings = settings
        self.seed = seed
        self.dtype = dtype
        self.path = path or choose_path(model, fast_path=settings.fast_path)
        is_encoder_decoder = getattr(model.config, "is_encoder_decoder", False)
        self.start_id = decoder_start_id(model.config) if is_encoder_decoder else None

    def generate(self, prompts: Prompts, stop_ids: Collection[int]) -> list[list[int]]:
        """Each prompt's new tokens, with the token that stopped it if one did."""
        run = beam_search if self.settings.num_beams > 1 else generate
        return run(self._decoder(), prompts, self._search(stop_ids))

    write = generate  # MIGRATE: use generate

    def _decoder(self) -> Decoder:
        if self.start_id is None:
            return FastDecoder(self.model, self.dtype) if self.path.fast else StockDecoder(self.model)
        if self.path.fast:
            return FastSeq2SeqDecoder(seq2seq_layers.layers_of(self.model, self.dtype), self.start_id)
        return StockSeq2SeqDecoder(self.model, self.start_id)

    def _search(self, stop_ids: Collection[int]) -> Search:
        settings = self.settings
        config = self.model.config
        search = Search(
            new_tokens=settings.tgt_length,
            stop_ids=stop_ids,
            context=context_length(vars(config)),
            top_k=settings.top_k,
            top_p=settings.top_p,
            temperature=settings.temperature,
            seed=self.seed,
            beams=settings.num_beams,
            length_penalty=settings.length_penalty,
            min_new_tokens=settings.min_new_tokens,
            no_repeat=settings.no_repeat_ngram_size,
        )
        if self.start_id is None:
            return search
        return replace(
            search,
            start_id=self.start_id,
            forced_first=getattr(config, "forced_bos_token_id", None),
            forced_last=getattr(config, "forced_eos_token_id", None),
        )
