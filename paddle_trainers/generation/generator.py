"""Joins a model, its decoder and the search that the settings ask for."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.framework import paddle
from paddle_trainers.generation.beams import beam_search
from paddle_trainers.generation.decoders import (
    CausalDecoder,
    Decoder,
    LockstepDecoder,
    PrefixDecoder,
    Prompts,
    RereadingDecoder,
)
from paddle_trainers.generation.fast_decoders import FastDecoder, FastSeq2SeqDecoder
from paddle_trainers.generation.search import Search, generate, stream
from paddle_trainers.generation.stock_decoders import StockDecoder, StockSeq2SeqDecoder
from paddle_trainers.models.config import context_length, decoder_start_id
from paddle_trainers.models.families import family_of_model
from paddle_trainers.runners.choice import ExecutionPath, choose_path
from paddle_trainers.runners.fast_model import FastLanguageModel

# isort: split
from paddlenlp.transformers import PretrainedModel


class Generator:
    """Generates from a causal language model or an encoder-decoder.

    `dtype` is that of mixed precision, if any. `path` is for a caller that has already chosen one. `any_rank` is for
    a model whose weights are spread over ranks that generate at the same time: see `LockstepDecoder`.
    """

    def __init__(
        self,
        model: paddle.nn.Layer,
        settings: GenerationSettings,
        seed: int,
        dtype: str | None = None,
        *,
        path: ExecutionPath | None = None,
        any_rank: Callable[[bool], bool] | None = None,
    ) -> None:
        self.model = model
        self.settings = settings
        self.seed = seed
        self.dtype = dtype
        self.any_rank = any_rank
        self.path = path or choose_path(model, fast_path=settings.fast_path)
        self.start_id = decoder_start_id(model.config) if family_of_model(model).is_encoder_decoder else None

    def generate(self, prompts: Prompts, stop_ids: Collection[int]) -> list[list[int]]:
        """Each prompt's new tokens, with the token that stopped it if one did."""
        search = self._search(stop_ids)
        if self.any_rank is None:
            return run_search(self._decoder(), prompts, search)
        decoder = LockstepDecoder(self._decoder(), self.any_rank)
        texts = run_search(decoder, prompts, search)
        decoder.finish()
        return texts

    def stream(self, prompt: Sequence[int], stop_ids: Collection[int]) -> Iterator[int]:
        """As `generate` for one prompt, a token at a time. It is for a causal model, and uses no beams.

        The cache lasts from call to call, so the weights must not change between them.
        """
        return stream(self._with_rereading(self.prefix_decoder), prompt, self._search(stop_ids))

    @cached_property
    def prefix_decoder(self) -> PrefixDecoder:
        """We know the layout of a model's own cache only for our families, and a wrapper may add a tuned prefix."""
        is_known = family_of_model(self.model).is_supported and isinstance(self.model, PretrainedModel)
        return PrefixDecoder(self._causal_decoder(), self._short_length(), resumes=is_known)

    def _decoder(self) -> Decoder:
        if self.start_id is not None and self.path.fast:
            return FastSeq2SeqDecoder(FastLanguageModel.of(self.model, self.dtype), self.start_id)
        if self.start_id is not None:
            return StockSeq2SeqDecoder(self.model, self.start_id)
        return self._with_rereading(self._causal_decoder())

    def _causal_decoder(self) -> CausalDecoder:
        return FastDecoder(FastLanguageModel.of(self.model, self.dtype)) if self.path.fast else StockDecoder(self.model)

    def _with_rereading(self, decoder: Decoder) -> Decoder:
        short_length = self._short_length()
        return decoder if short_length is None else RereadingDecoder(decoder, short_length)

    def _short_length(self) -> int | None:
        return family_of_model(self.model).short_context_length(vars(self.model.config))

    def _search(self, stop_ids: Collection[int]) -> Search:
        config = self.model.config
        search = Search.from_settings(
            self.settings, stop_ids, context_length=context_length(vars(config)), seed=self.seed, start_id=self.start_id
        )
        if self.start_id is None:
            return search
        return replace(
            search,
            forced_first_id=getattr(config, "forced_bos_token_id", None),
            forced_last_id=getattr(config, "forced_eos_token_id", None),
        )


def run_search(decoder: Decoder, prompts: Prompts, search: Search) -> list[list[int]]:
    """Beam search if there are several beams, and otherwise greedy search or sampling."""
    run = beam_search if search.num_beams > 1 else generate
    return run(decoder, prompts, search)
