import json
from pathlib import Path

import numpy as np
import pytest

from paddle_trainers import add_lora, load_model
from paddle_trainers.data.batching.batches import Collator
from paddle_trainers.data.batching.seq2seq import Seq2SeqCollator, Seq2SeqTokens
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.tensors import assign
from paddle_trainers.runners.choice import choose_path
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.seq2seq import run_fast, run_stock
from tests import tiny_seq2seq as tiny

RECORDED = json.loads((Path(__file__).parent.parent / "references" / "seq2seq.json").read_text())
DROPOUT = {"dropout_rate": 0.2, "dropout": 0.2, "attention_dropout": 0.2, "activation_dropout": 0.2}


@pytest.fixture(params=list(tiny.CONFIGS))
def kind(request):
    return request.param


@pytest.fixture
def folder(kind, tmp_path):
    return tiny.write_model(tmp_path / "model", kind)


def batch_of(model, rows=None):
    batch = Seq2SeqCollator(Collator(tiny.PAD))(rows or tiny.token_rows())
    return Seq2SeqTokens(model.config.decoder_start_token_id, tiny.PAD, False).complete(batch, True)


def step(run, model, batch, **options):
    model.clear_gradients()
    totals, best = run(model, batch, ForwardOptions(scale=1.0, smoothing=0.1, **options))
    return totals, best, {name: p.grad.numpy().copy() for name, p in model.named_parameters() if not p.stop_gradient}


def assert_same(first, second):
    assert first[0].objective == pytest.approx(second[0].objective, rel=1e-5)
    assert first[0].nll == pytest.approx(second[0].nll, rel=1e-5)
    assert first[1].tolist() == second[1].tolist()
    for name, gradient in first[2].items():
        np.testing.assert_allclose(gradient, second[2][name], atol=1e-4 + 2e-4 * abs(gradient).max(), err_msg=name)


@pytest.mark.parametrize("run", [run_fast, run_stock])
def test_loss_and_gradients_are_those_of_transformers(kind, folder, run):
    model = load_model(folder)
    totals, _, gradients = step(run, model, batch_of(model))
    assert totals.objective == pytest.approx(RECORDED[kind]["loss"], rel=1e-5)
    norms = {family_of_model(model).torch_name(path): np.linalg.norm(gradient) for path, gradient in gradients.items()}
    if kind == "bart":
        norms["model.shared.weight"] = norms.pop("lm_head.weight")
    assert norms == pytest.approx(RECORDED[kind]["gradients"], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("lora", [False, True])
def test_the_paths_agree_on_left_padding_gaps_in_labels_and_groups(folder, lora, monkeypatch):
    monkeypatch.setattr("paddle_trainers.runners.seq2seq.CPU_SEQ2SEQ_GROUP_TOKENS", 160)
    model = load_model(folder)
    if lora:
        for name, parameter in add_lora(model).named_parameters():
            if name.endswith("lora_B"):
                assign(parameter, np.random.RandomState(0).normal(0, 0.05, parameter.shape))
    batch = batch_of(model)
    for key in ("input_ids", "attention_mask"):
        batch[key][3] = np.roll(batch[key][3], 5)
    batch["labels"][1, 10:20] = -100
    batch["labels"][2] = -100
    assert_same(step(run_fast, model, batch, predict=True), step(run_stock, model, batch, predict=True))


def test_gated_silu_agrees_too(tmp_path):
    model = load_model(tiny.write_model(tmp_path, "flan", feed_forward_proj="gated-silu"))
    assert_same(step(run_fast, model, batch_of(model)), step(run_stock, model, batch_of(model)))


def test_recompute_draws_the_same_dropout_again(kind, tmp_path):
    model = load_model(tiny.write_model(tmp_path, kind, **DROPOUT))
    quiet = step(run_fast, model, batch_of(model))
    model.train()
    results = []
    for recompute in (False, True):
        np.random.seed(0)
        results.append(step(run_fast, model, batch_of(model), recompute=recompute))
    assert_same(*results)
    assert results[0][0].objective != pytest.approx(quiet[0].objective, rel=1e-4)


def test_dropout_falls_where_the_stock_model_has_it(kind, tmp_path, monkeypatch):
    """Each place gets a rate of its own, and both paths must ask for the same ones in the same order."""
    model = load_model(tiny.write_model(tmp_path, kind, **DROPOUT))
    asked = []
    model.train()
    for number, layer in enumerate(model.sublayers()):
        if isinstance(layer, paddle.nn.Dropout):
            layer.p = number / 1000
        elif isinstance(getattr(layer, "dropout", None), float):
            layer.dropout = number / 1000
    ops = kernels_for()
    attention = ops.general_attention
    monkeypatch.setattr(paddle.nn.functional, "dropout", lambda x, p, **_: asked.append(p) or x)
    monkeypatch.setattr(ops, "dropout", lambda x, rate, seed: asked.append(rate) or x)
    monkeypatch.setattr(ops, "general_attention", lambda *a: asked.append(a[5].dropout) or attention(*a))
    run_stock(model, batch_of(model), ForwardOptions())
    stock = list(asked)
    asked.clear()
    run_fast(model, batch_of(model), ForwardOptions())
    assert asked == stock and len(stock) > 10


def test_a_hook_or_a_foreign_layer_sends_the_model_to_the_stock_path(folder):
    model = load_model(folder)
    assert choose_path(model).fast
    hook = model.sublayers()[5].register_forward_post_hook(lambda *_: None)
    assert "has a hook" in choose_path(model).stock_reason
    hook.remove()
    model.extra = paddle.nn.Tanh()
    assert "Tanh" in choose_path(model).stock_reason
