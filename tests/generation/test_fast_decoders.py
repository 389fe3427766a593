import numpy as np
import pytest

from paddle_trainers import load_model
from paddle_trainers.framework import paddle
from paddle_trainers.generation import fast_decoders
from paddle_trainers.generation.fast_decoders import FastDecoder
from paddle_trainers.kernels import native
from paddle_trainers.runners.fast_model import FastLanguageModel
from tests.references import family_cases as cases
from tests.runners.test_causal_lm import with_random_lora

# The rows that go on at each step: they end, fork beyond the recorded number, and end again.
STEPS = [[0, 1, 2], [0, 1, 2], [0, 1, 2], [0, 2], [0, 0, 1, 1], [0, 1, 2, 3], [1, 1, 3], [2], [0]]


@paddle.no_grad()
def decode(model):
    """The logits of each step, and the names of the last step's native calls."""
    decoder = FastDecoder(FastLanguageModel.of(model))
    logits = [decoder.start([[3, 4, 5, 6, 7], [8], [9, 10]], len(STEPS) + 1, num_beams=2).numpy()]
    names = []
    native.observers.append(lambda name, flops: names.append(name))
    try:
        for step, rows in enumerate(STEPS):
            names.clear()
            logits.append(decoder.advance(np.array(rows), np.arange(len(rows)) + step).numpy())
    finally:
        native.observers.pop()
    return np.concatenate(logits), names


def assert_replayed_exactly(model, monkeypatch):
    replayed, names = decode(model)
    assert names.count("replay") == 1
    assert "cached_attention" not in names
    monkeypatch.setattr(fast_decoders, "_ATTEMPTS_TO_RECORD", 0)
    expected, names = decode(model)
    assert "cached_attention" in names
    assert np.array_equal(replayed, expected)


@pytest.mark.parametrize("case", ["qwen3", "gemma2", "olmo2"])
def test_every_family_with_lora_is_replayed_exactly(case, tmp_path, monkeypatch):
    model = with_random_lora(load_model(cases.write_model(tmp_path, case)))
    model.eval()
    assert_replayed_exactly(model, monkeypatch)
