"""The shared block, in combinations of options that no shipped family has, and what a family relies on."""

from dataclasses import replace

import numpy as np
import pytest

from paddle_trainers import load_model
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.data.batching.batches import Collator
from paddle_trainers.framework import nn, paddle
from paddle_trainers.generation.generator import Generator
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.models import block
from paddle_trainers.models.families import family_of_model
from paddle_trainers.runners import causal_lm
from paddle_trainers.runners.choice import choose_path
from paddle_trainers.runners.dropout_seeds import BlockSeeds, SeedSource
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.positions import relative_bias
from paddle_trainers.runners.transformer import TransformerStack
from tests import tiny, tiny_seq2seq

VOCABULARY = 258
WIDTH = 32
HEADS = 4
LENGTHS = np.array([5, 1, 9])


class GptLike(nn.Layer):
    """Learned positions, LayerNorm before each sublayer, biases and a plain MLP: all Paddle's own layers."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(64, WIDTH)
        self.layers = nn.LayerList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 48, 0.0, "gelu", normalize_before=True) for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, ids):
        length = ids.shape[1]
        x = self.tokens(ids) + self.positions(paddle.arange(length))
        for layer in self.layers:
            x = layer(x, paddle.triu(paddle.full([length, length], -1e9), 1))
        return self.norm(x)


class GptLikeLM(nn.Layer):
    base_model_prefix = "gpt"

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.gpt = GptLike(config)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        return self.lm_head(self.gpt(input_ids))


def describe_stack(gpt):
    return block.StackSpec(
        embedding=block.EmbeddingSpec(gpt.tokens.weight, positions=gpt.positions.weight),
        blocks=[block.describe_paddle_block(layer, "gelu") for layer in gpt.layers],
        num_heads=HEADS,
        num_kv_heads=HEADS,
        head_dim=WIDTH // HEADS,
        causal=True,
        norm_first=True,
        final_norm=block.describe_layer_norm(gpt.norm),
    )


@pytest.fixture
def gpt(tiny_llama, monkeypatch):
    """A model whose family gives nothing but a description. The family borrows Llama's place in the registry."""
    config = load_model(tiny_llama).config
    paddle.seed(0)
    model = GptLikeLM(config)
    spec = block.FastPathSpec(
        backbone_class=GptLike,
        describe_backbone=lambda backbone: block.BackboneSpec(decoder=describe_stack(backbone)),
        lm_class=GptLikeLM,
        describe_lm_head=lambda model: block.LMHeadSpec(*block.projections(model.lm_head)),
        layer_classes=(GptLike, nn.Dropout, nn.LayerNorm, nn.MultiHeadAttention, nn.TransformerEncoderLayer),
    )
    monkeypatch.setattr(type(family_of_model(model)), "fast_path", lambda self, config: spec)
    return model


@pytest.mark.parametrize("recompute", [False, True])
def test_a_new_family_trains_on_the_fast_path_from_its_description_alone(gpt, recompute):
    assert choose_path(gpt).fast
    batch = Collator(0)(tiny.token_rows([2, 30, 7]))

    def step(run, options):
        gpt.clear_gradients()
        totals, _ = run(gpt, batch, options)
        return totals.nll, {name: parameter.grad.numpy().copy() for name, parameter in gpt.named_parameters()}

    fast_loss, fast = step(causal_lm.run_fast, ForwardOptions(0.1, recompute=recompute))
    stock_loss, stock = step(causal_lm.run_stock, ForwardOptions(0.1))
    assert fast_loss == pytest.approx(stock_loss, rel=1e-5)
    for name, gradient in stock.items():
        np.testing.assert_allclose(fast[name], gradient, atol=1e-4, err_msg=name)


def test_a_new_family_generates_on_the_fast_path_from_its_description_alone(gpt):
    def uncached(prompt):
        text = list(prompt)
        for _ in range(8):
            text.append(int(gpt(paddle.to_tensor([text]))[0, -1].argmax()))
        return text[len(prompt) :]

    prompts = [[5, 6, 7, 8], [9]]
    assert Generator(gpt, GenerationSettings(tgt_length=8), 0).generate(prompts, []) == [uncached(x) for x in prompts]


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_wanted_tokens_get_the_states_that_they_have_among_all(gpt, norm_first, causal, biased):
    bias = block.RelativeBiasSpec(paddle.randn([8, HEADS])) if biased else None
    spec = replace(describe_stack(gpt.gpt), norm_first=norm_first, causal=causal, relative_bias=bias)
    stack = TransformerStack(spec)
    ids = np.arange(LENGTHS.sum())
    positions = np.concatenate([np.arange(length) for length in LENGTHS])
    wanted = np.array([2, 5, 9])
    all_states = stack.hidden_states(ids, positions, Spans(LENGTHS)).numpy()
    wanted_states = stack.hidden_states(ids, positions, Spans(LENGTHS), wanted=wanted).numpy()
    np.testing.assert_allclose(wanted_states, all_states[wanted], atol=1e-5)


@pytest.mark.parametrize("side", ["encoder", "decoder"])
def test_the_relative_bias_is_that_of_paddlenlp_at_every_distance(tmp_path, side):
    attention = getattr(load_model(tiny_seq2seq.write_model(tmp_path, "t5")).t5, side).block[0].layer[0].SelfAttention
    reach = 200
    spec = block.RelativeBiasSpec(attention.relative_attention_bias.weight)
    expected = attention.compute_bias(reach + 1, 2 * reach + 1)[0, :, reach]
    np.testing.assert_array_equal(relative_bias(spec, reach, causal=side == "decoder").numpy(), expected.numpy())


def test_each_seed_order_stays_as_released_runs_drew_it(gpt):
    def drawn(order):
        np.random.seed(0)
        seeds = SeedSource(replace(describe_stack(gpt.gpt), seed_order=order)).draw()
        return seeds, np.random.randint(2**31)

    stream = np.random.RandomState(0).randint(2**31, size=19).tolist()
    seeds, following = drawn(block.SeedOrder.BLOCKS_FIRST)
    assert seeds.blocks[1] == BlockSeeds(stream[6], stream[7], mlp_activation=stream[8], mlp_output=stream[9])
    assert (seeds.embedding, seeds.final, following) == (stream[12], stream[13], stream[18])
    seeds, following = drawn(block.SeedOrder.EMBEDDING_FIRST)
    assert seeds.blocks[1] == BlockSeeds(stream[4], stream[5], mlp_output=stream[6])
    assert (seeds.embedding, following) == (stream[0], stream[7])
    _, following = drawn(block.SeedOrder.NONE)
    assert following == stream[0]
