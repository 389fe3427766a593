import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from paddle_trainers import load_model
from paddle_trainers.cli.main import main
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.framework import paddle
from paddle_trainers.generation.beams import beam_search
from paddle_trainers.generation.generator import Generator
from paddle_trainers.generation.search import Search
from tests import tiny_seq2seq as tiny
from tests.runs import ROOT

RECORDED = json.loads((Path(__file__).parent.parent / "references" / "seq2seq.json").read_text())


@pytest.fixture(scope="module", params=[*tiny.CONFIGS, "llama"])
def case(request, tmp_path_factory, tiny_llama):
    kind = request.param
    model = load_model(tiny_llama if kind == "llama" else tiny.write_model(tmp_path_factory.mktemp(kind), kind))
    return kind, model, [[token % model.config.vocab_size for token in prompt] for prompt in tiny.PROMPTS]


@pytest.mark.parametrize("fast", [True, False])
def test_a_batch_gets_the_texts_that_transformers_writes_one_at_a_time(case, fast):
    kind, model, prompts = case
    for search, expected in zip(tiny.SEARCHES, RECORDED[kind]["texts"], strict=True):
        generator = Generator(model, GenerationSettings(fast_path=fast, tgt_length=tiny.NEW_TOKENS, **search), seed=0)
        assert generator.path.fast == fast
        assert generator.generate(prompts, tiny.STOP_IDS) == expected, search


def test_sampling_is_seeded_keeps_the_rules_and_ignores_the_batch(case):
    _, model, prompts = case
    settings = GenerationSettings(tgt_length=12, top_k=20, min_new_tokens=9, no_repeat_ngram_size=1)
    texts = Generator(model, settings, seed=1).generate(prompts, tiny.STOP_IDS)
    assert texts[1:2] == Generator(model, settings, seed=1).generate(prompts[1:2], tiny.STOP_IDS)
    assert texts != Generator(model, settings, seed=2).generate(prompts, tiny.STOP_IDS)
    assert all(len(text) > 9 and len(set(text[:-1])) == len(text) - 1 for text in texts)


class Chain:
    """A decoder whose logits depend on the last token alone."""

    def __init__(self, table):
        self.table = table

    def start(self, prompts, max_new_tokens, num_beams):
        return paddle.to_tensor(self.table[[prompt[-1] for prompt in prompts]])

    def advance(self, rows, tokens):
        return paddle.to_tensor(self.table[tokens])


@pytest.mark.parametrize("seed", range(10))
def test_enough_beams_find_the_best_of_all_texts(seed):
    table = np.random.RandomState(seed).normal(size=(4, 4)).astype("float32")
    log_p = table - np.log(np.exp(table).sum(axis=1, keepdims=True))
    penalty = seed % 3
    texts = [text for n in (1, 2, 3) for text in itertools.product(range(4), repeat=n)]
    texts = [text for text in texts if 0 not in text[:-1] and (text[-1] == 0 or len(text) == 3)]
    best = max(texts, key=lambda text: log_p[(1, *text[:-1]), text].sum() / len(text) ** penalty)
    assert beam_search(Chain(table), [[1]], Search(3, [0], num_beams=50, length_penalty=penalty)) == [list(best)]


def test_a_search_ends_even_if_every_token_is_banned():
    search = Search(9, [0], num_beams=2, min_new_tokens=9, no_repeat_ngram_size=1)
    (text,) = beam_search(Chain(np.zeros((3, 3), "float32")), [[1]], search)
    assert text == [2, 0]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_models_translate_as_in_transformers(name, tmp_path, capsys):
    rows = (ROOT / "llm/data/e2e/dev.json").read_text().splitlines()[:4]
    (tmp_path / "in.txt").write_text("".join(json.loads(row)["tgt"] + "\n" for row in rows))
    flags = ["--prompt_template", "translate English to German: {src}", "--num_beams", "4", "--tgt_length", "48"]
    assert main(["generate", name, "--input", str(tmp_path / "in.txt"), "--threads", "1", *flags]) == 0
    assert [json.loads(line)["output"] for line in capsys.readouterr().out.splitlines()] == RECORDED[name]
