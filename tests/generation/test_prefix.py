"""A text that is resumed from the cache has the logits of one that is computed whole."""

import numpy as np
import pytest

from paddle_trainers import load_model
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.framework import paddle
from paddle_trainers.generation.generator import Generator
from tests.references import family_cases as cases

TEXT = np.random.RandomState(0).randint(2, 258, 60).tolist()
# Each prompt, and how many of its tokens the one before has left, with the one token that followed it.
PROMPTS = [
    (TEXT[:9], 0),
    (TEXT[:20], 10),
    (TEXT[:20], 19),
    ([*TEXT[:5], 1, *TEXT[6:15]], 5),
    (TEXT[:40], 5),  # longer than LongRoPE's short rows
    (TEXT[:55], 41),
    ([*TEXT[:12], 1, *TEXT[13:30]], 12),
    (TEXT[:8], 7),  # and short again
    (TEXT[1:9], 0),
]


@pytest.mark.parametrize("case", ["llama", "qwen2", "mistral", "gemma3", "phi4_mini", "gpt2"])
@pytest.mark.parametrize("fast", [True, False], ids=["fast", "stock"])
def test_the_logits_are_those_of_the_whole_text(case, fast, tmp_path):
    model = load_model(cases.write_model(tmp_path, case))
    decoder = Generator(model, GenerationSettings(fast_path=fast), 0).prefix_decoder
    for prompt, kept in PROMPTS:
        token = TEXT[len(prompt)]
        with paddle.no_grad():
            found = [decoder.start([prompt], 2).numpy(), decoder.advance(np.array([0]), np.array([token])).numpy()]
            expected = model(paddle.to_tensor([[*prompt, token]]))[0][0, -2:].numpy()
        np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-4)
        changes_every_key = case == "phi4_mini" and prompt in (TEXT[:40], TEXT[:8])
        assert decoder.kept == (0 if changes_every_key else kept)


@paddle.no_grad()
def resumed_and_whole(folder):
    model = load_model(folder, dtype="bfloat16", frozen=True)
    logits = []
    for prompts in ([TEXT[:20], TEXT[:31]], [TEXT[:31]]):
        decoder = Generator(model, GenerationSettings(), 0).prefix_decoder
        *_, last = (decoder.start([prompt], 1) for prompt in prompts)
        logits.append(last.astype("float32").numpy())
    return logits


@pytest.mark.parametrize("case", ["llama", "qwen3"])
def test_on_a_gpu(gpu, case, tmp_path):
    ((resumed, whole),) = gpu.call(1, resumed_and_whole, cases.write_model(tmp_path, case))
    assert whole.std() > 0.5
    np.testing.assert_allclose(resumed, whole, atol=0.1)


def test_a_cache_that_starts_with_a_tuned_prefix_is_not_cut(tiny_llama):
    from paddlenlp.peft import PrefixConfig, PrefixModelForCausalLM

    config = PrefixConfig(num_prefix_tokens=3, num_attention_heads=2, num_hidden_layers=2, hidden_size=24)
    model = PrefixModelForCausalLM(load_model(tiny_llama), config)
    assert not Generator(model, GenerationSettings(), 0).prefix_decoder.resumes


def test_a_model_of_no_family_reads_each_text_whole():
    from paddlenlp.transformers import GPTConfig, GPTForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = GPTForCausalLM(GPTConfig(vocab_size=258, **sizes))
    model.eval()
    generator = Generator(model, GenerationSettings(tgt_length=3), 0)
    for prompt in (TEXT[:5], TEXT[:9]):
        assert [list(generator.stream(prompt, []))] == generator.generate([prompt], [])
        assert generator.prefix_decoder.kept == 0
