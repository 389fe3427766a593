import numpy as np
import pytest

from paddle_trainers import UserError, load_model
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.framework import paddle
from paddle_trainers.generation.fast_decoders import FastDecoder
from paddle_trainers.generation.generator import Generator
from paddle_trainers.generation.search import Search, generate
from paddle_trainers.generation.stock_decoders import StockDecoder
from paddle_trainers.runners.fast_model import FastLanguageModel

PROMPTS = [np.random.RandomState(length).randint(2, 258, length).tolist() for length in (3, 40, 1, 17)]


def fast_decoder(model):
    return FastDecoder(FastLanguageModel.of(model))


def uncached(model, prompt, count):
    new = []
    for _ in range(count):
        new.append(int(model(paddle.to_tensor([prompt + new]))[0][0, -1].argmax()))
    return new


@pytest.mark.parametrize("decoder", [fast_decoder, StockDecoder])
def test_rows_that_finish_early_leave_the_others_unchanged(tiny_llama, decoder):
    model = load_model(tiny_llama)
    whole = [uncached(model, prompt, 20) for prompt in PROMPTS]
    stops = {whole[0][1], whole[3][6]}
    expected = [row[: next((i + 1 for i, token in enumerate(row) if token in stops), 20)] for row in whole]
    assert len({len(row) for row in expected}) > 1
    assert generate(decoder(model), PROMPTS, Search(20, stops)) == expected


def test_generation_ends_with_the_models_context(tiny_llama):
    model = load_model(tiny_llama)
    assert [len(row) for row in generate(fast_decoder(model), [[5] * 510, [5]], Search(6, (), context_length=512))] == [
        3,
        6,
    ]
    with pytest.raises(UserError, match="513 tokens"):
        generate(fast_decoder(model), [[5] * 513], Search(6, (), context_length=512))


def test_sampling_depends_on_the_seed_and_not_on_the_batch(tiny_llama):
    def sampled(prompts, seed):
        return generate(fast_decoder(model), prompts, Search(10, (), top_k=0, seed=seed))

    model = load_model(tiny_llama)
    assert sampled(PROMPTS, 1)[2:] == sampled(PROMPTS[2:], 1) != sampled(PROMPTS[2:], 2)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_rank_that_has_finished_makes_as_many_passes_as_the_others(tiny_llama, num_beams):
    model = load_model(tiny_llama)
    settings = GenerationSettings(tgt_length=4, num_beams=num_beams, fast_path=False)
    prompts = [[5] * 511]  # which leaves room for two tokens
    expected = Generator(model, settings, 0).generate(prompts, [])
    passes = []
    model.register_forward_pre_hook(lambda *_: passes.append(None))
    asked = []

    def any_rank(unfinished):
        asked.append(unfinished)
        return len(asked) < 4

    assert Generator(model, settings, 0, any_rank=any_rank).generate(prompts, []) == expected
    assert asked == [True, False, False, False]
    assert len(passes) == 4
