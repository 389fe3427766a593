import json

import numpy as np
import pytest

from paddle_trainers import (
    Average,
    Fuse,
    Parallel,
    Stack,
    UserError,
    add_adapter,
    add_fusion,
    add_head,
    add_lora,
    delete_adapter,
    freeze_adapter,
    load_model,
    set_active_adapters,
    train_adapter,
    watch_fusion,
)
from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.adapters.modules import adapter_context, adapters_of
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.models.tensors import assign
from paddle_trainers.runners import labelled as task_paths
from paddle_trainers.runners.options import ForwardOptions
from tests import tiny_tasks
from tests.adapters.support import assert_close, gradients, randomise, states
from tests.references import task_cases

SITE = "1_feed_forward"


@pytest.fixture
def model(bases):
    """A BERT with the adapters a (seq_bn), b (double_seq_bn), and p and q (par_bn)."""
    model = load_model(bases["bert"])
    for name, preset in {"a": "seq_bn", "b": "double_seq_bn", "p": "par_bn", "q": "par_bn"}.items():
        add_adapter(model, name, preset)
    return randomise(model)


def trained(model):
    return {name for name, part in adapters_of(model).items() if part.is_trained}


def test_sizes_and_first_weights(tmp_path):
    wide = {**tiny_tasks.CONFIG, "hidden_size": 768, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(wide))
    model = add_adapter(add_adapter(load_model(tmp_path, pretrained=False), "a"), "h", init_weights="houlsby")
    plain, held = states(model), adapters_of(add_fusion(add_adapter(model, "p", "par_bn"), ["a", "h"]))
    assert [sum(x.size for x in held[name].parameters()) for name in ("a", "a,h")] == [74_544, 3 * 768**2 + 2 * 768]
    a, h, p = (held[name]["0_feed_forward"].down_weight.numpy() for name in "ahp")
    assert [a.std(), abs(h).max(), abs(p).max()] == pytest.approx([0.02, 0.02, 768**-0.5], rel=0.02)
    assert_close(states(set_active_adapters(model, "p")), plain, 0)


def test_compositions_follow_their_formulas(model):
    x, f = np.random.RandomState(0).normal(size=(2, 6, 32)).astype(np.float32)
    held = adapters_of(randomise(add_fusion(add_fusion(model, ["p", "q"]), Fuse(["b", "a"], "p", name="deep"))))

    def weights(name):
        return {key: value.numpy() for key, value in held[name][SITE].state_dict().items()}

    def adapter(name, f):
        w, u = weights(name), {"a": x + f, "b": f}.get(name, x)
        inner = u @ w["down_weight"] + w["down_bias"]
        active = inner / (1 + np.exp(-inner)) if name == "b" else inner.clip(0)
        return (active @ w["up_weight"] + w["up_bias"]) * (4 if name in "pq" else 1)

    def fused(name, *outputs):
        w = weights(name)
        query = x @ w["query_weight"] + w["query_bias"]
        scores = np.array([(query * (y @ w["key_weight"] + w["key_bias"])).sum(1, keepdims=True) for y in outputs])
        chances = np.exp(scores - scores.max(0)) / np.exp(scores - scores.max(0)).sum(0)
        return f + sum(chance * (y @ w["value_weight"]) for chance, y in zip(chances, outputs, strict=True))

    for setup, wanted in [
        (Stack("p", "q"), f + adapter("p", f) + adapter("q", f)),
        (Average("a", "b", weights=[1, 3]), f + adapter("a", f) / 4 + adapter("b", f) * 3 / 4),
        (Fuse("p", "q"), fused("p,q", adapter("p", f), adapter("q", f))),
        ("deep", fused("deep", adapter("a", f + adapter("b", f)), adapter("p", f))),
    ]:
        view = adapter_context(set_active_adapters(model, setup), kernels_for())
        assert_close(view(SITE, paddle.to_tensor(x), paddle.to_tensor(f)), wanted)


def test_averaging_an_adapter_with_its_copy_changes_nothing(model):
    held = adapters_of(model)
    for source, target in zip(held["p"].parameters(), held["q"].parameters(), strict=True):
        assign(target, source.numpy())
    assert_close(states(set_active_adapters(model, Average("p", "q"))), states(set_active_adapters(model, "p")))


def test_each_result_of_parallel_is_that_of_its_member_alone(model):
    randomise(add_adapter(add_adapter(model, "x", "lora"), "y", "lora", rank=2))
    for name, kind in {"a": "regression", "x": "span", "y": "embedding"}.items():
        add_head(model, kind, name=name)
    batch = task_cases.batch("bert")
    together = set_active_adapters(model, Stack("p", Parallel("a", "x", ["b", "y"])))(**batch)
    for found, setup in zip(together, (["p", "a"], ["p", "x"], ["p", "b", "y"]), strict=True):
        assert_close(found, set_active_adapters(model, setup)(**batch), 0)


def test_a_member_that_a_site_lacks_gets_no_attention_there(model):
    with watch_fusion(set_active_adapters(add_fusion(model, ["b", "a"], temperature=True), "b,a")) as watch:
        states(model)
    assert watch.means()["b,a"]["0_attention"] == [1, 0]
    warm = watch.last["b,a"]["0_feed_forward"]
    assign(adapters_of(model)["b,a"]["0_feed_forward"].steps, np.float32([800]))
    with watch_fusion(model) as watch:
        states(model)
    cool = watch.last["b,a"]["0_feed_forward"]
    assert_close(np.log(cool[:, 0] / cool[:, 1]), 5 * np.log(warm[:, 0] / warm[:, 1]))


def test_a_gate_leaves_out_padding(bases):
    model = add_head(add_adapter(load_model(bases["bert"]), "g", use_gating=True), "regression")
    set_active_adapters(randomise(model), "g")
    batch, rows = task_cases.batch("roberta"), Sequences.of(task_cases.batch("roberta"), None)
    alone = [model([ids]).item() for ids in rows.by_sequence(rows.ids)]
    assert_close(model(**batch), alone)
    assert_close(task_paths.run_fast(model, rows, ForwardOptions())[0], alone)


@pytest.mark.parametrize("kind", ["bert", "llama", "t5"])
def test_recomputing_repeats_the_dropout(kind, bases):
    model = add_adapter(add_adapter(load_model(bases[kind]), "a", dropout=0.3), "b")
    train_adapter(randomise(add_fusion(model, ["a", "b"], dropout_prob=0.3)), ["a", "a,b"], with_members=True)
    still, found = gradients(model, fast=True), []
    model.train()
    for recompute in (False, True):
        np.random.seed(0)
        found.append(gradients(model, fast=True, recompute=recompute))
    for path, gradient in found[0].items():
        assert_close(found[1][path], gradient)
    assert max(abs(found[0][path] - still[path]).max() for path in still) > 0.1


def test_what_is_trained_frozen_and_deleted(model, bases):
    add_fusion(add_head(add_head(model, "regression", name="a"), "span", name="other"), ["a", "b"])
    assert trained(train_adapter(model, ["p", "a"])) == {"p", "a"} and model.active_head == "a"
    assert {path.split(".")[1] for path, x in model.named_parameters() if not x.stop_gradient} == {
        "adapters",
        "a",
        "other",
    }
    assert trained(freeze_adapter(model, "p")) == {"a"}
    assert trained(train_adapter(model, Fuse("a", "b"))) == {"a,b"}
    assert trained(train_adapter(model, "a,b", with_members=True)) == {"a", "b", "a,b"}
    for name in ("a,b", *"abpq"):
        delete_adapter(model, name)
    assert adapters_of(model) is None
    assert_close(states(model), states(load_model(bases["bert"])), 0)


def test_lora_is_one_more_kind(bases):
    plain, model = (
        states(load_model(bases["llama"])),
        add_lora(load_model(bases["llama"]), 2, target_modules=["v_proj"]),
    )
    first = states(randomise(add_adapter(model, "second", "lora")))
    assert trained(train_adapter(model, "second")) == {"second"} and len(lora_layers(model)) == 14
    assert abs(states(model) - first).max() > 0.1 < abs(first - plain).max()
    assert_close(states(set_active_adapters(model, "lora"), fast=True), first)
    assert_close(states(delete_adapter(model, "lora")), plain, 0)
    assert not lora_layers(model)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: add_adapter(m, "A"), "already has 'A'"),
        (lambda m: add_adapter(m, "../x"), "cannot name an adapter"),
        (lambda m: add_head(m, "span", name="/x"), "cannot name a head"),
        (lambda m: add_fusion(m, Fuse("a", "b", name="..")), "cannot name"),
        (lambda m: add_adapter(m, "x", "seq-bn"), "Did you mean 'seq_bn'"),
        (lambda m: add_adapter(m, "x", reduction=2), "Did you mean 'reduction_factor'"),
        (lambda m: add_adapter(m, "x", reduction_factor={0: 2}), "no entry for layer 1"),
        (lambda m: add_adapter(m, "x", reduction_factor=0), "reduction_factor must be above 0"),
        (lambda m: add_adapter(m, "x", ln_after="no"), "true or false"),
        (lambda m: add_adapter(m, "x", leave_out=[2]), "the model's last is 1"),
        (lambda m: add_adapter(m, "x", leave_out=[0, 1]), "no place"),
        (lambda m: add_lora(m), "has named adapters"),
        (lambda m: train_adapter(m, "x"), "Call add_adapter"),
        (lambda m: train_adapter(m, Fuse("a", "b")), "add_fusion"),
        (lambda m: train_adapter(m, Parallel("a", "b")), "Call add_head"),
        (lambda m: train_adapter(add_adapter(m, "x", "lora"), Average("a", "x")), "'x' is none"),
        (lambda m: train_adapter(add_adapter(add_adapter(m, "x", "lora"), "y", "lora"), ["x", "y"]), "One LoRA"),
        (lambda m: delete_adapter(add_fusion(m, ["a", "b"]), "a"), "The fusion 'a,b' uses 'a'"),
        (lambda m: Average("a", "b", weights=[1]), "a weight for each"),
        (lambda m: Fuse("a", Parallel("p", "q")), "holds names and Stacks"),
    ],
)
def test_what_cannot_work_is_refused(call, words, model):
    with pytest.raises(UserError, match=words):
        call(model)


def test_a_decoder_takes_no_gate(bases):
    with pytest.raises(UserError, match="later tokens"):
        add_adapter(load_model(bases["llama"]), "a", use_gating=True)
