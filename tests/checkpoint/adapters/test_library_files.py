"""The folders that the `adapters` library wrote give the outputs that it gave, on both paths."""

import json
import shutil

import pytest

from paddle_trainers import (
    UserError,
    load_adapter,
    load_model,
    set_active_adapters,
    train_adapter,
    watch_fusion,
)
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.runners.choice import choose_path
from tests import runs, tiny_tasks
from tests.adapters.support import assert_close, gradients, states
from tests.references import adapter_cases as cases

RECORDED = json.loads((cases.FOLDER / "outputs.json").read_text())


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in cases.MODELS for name in RECORDED[kind]])
def test_outputs_are_the_librarys_and_gradients_agree_between_the_paths(kind, name, bases, capsys):
    model, wanted, setup = load_model(bases[kind]), RECORDED[kind][name], cases.STACK if name == "stack" else [name]
    for part in setup:
        load_adapter(model, cases.FOLDER / kind, part, with_head=False)
    train_adapter(model, setup, with_members=True)
    assert choose_path(model).fast
    for fast in (False, True):
        with watch_fusion(model) as watch:
            assert_close(states(model, fast)[:, :4], wanted["states"])
        if "attention" in wanted:
            assert_close(watch.last[name]["0_feed_forward"], wanted["attention"])
    stock, fast = gradients(model), gradients(model, fast=True, recompute=name in ("stack", "gated"))
    assert len(stock) == len(fast) == len(adapters_of(model).parameters())
    for path, gradient in stock.items():
        assert_close(fast[path], gradient)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_heads_give_the_librarys_logits(kind, bases):
    model = load_model(bases[kind])
    for name, head in zip(cases.adapters_for(kind), cases.heads_for(kind), strict=False):
        model = set_active_adapters(load_adapter(model, cases.FOLDER / kind / name, load_as=head), head)
        assert model.head.spec.kind == head
        assert_close(model(**cases.batch(kind)), RECORDED[kind][name]["head"])
    assert model.heads["single_label"].spec.labels == ("x", "y", "z")


@pytest.fixture
def copied(tmp_path):
    def change(config=(), **record):
        path = shutil.copytree(cases.FOLDER / "bert/seq", tmp_path / "seq") / "adapter_config.json"
        old = json.loads(path.read_text())
        path.write_text(json.dumps({**old, **record, "config": {**old["config"], **dict(config)}}))
        return path.parent

    return change


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"config": {"phm_layer": True}}, "phm_layer=True, which is not offered"),
        ({"config": {"inv_adapter": "nice"}}, "inv_adapter"),
        ({"config": {"architecture": "prefix_tuning"}}, "prefix_tuning"),
        ({"config": {"mh_adapter": True}}, "lacks 8"),
        ({"config": {"leave_out": [0]}}, "has no place"),
        ({"config": {"reduction_factor": 4}}, "has shape"),
        ({"name": "../seq"}, "cannot name an adapter"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused_and_leaves_no_trace(changes, words, copied, bases):
    model = load_model(bases["bert"])
    with pytest.raises(UserError, match=words):
        load_adapter(model, copied(**changes))
    assert adapters_of(model) is None and not model.heads


def test_another_backbone_a_pickle_and_another_release(copied, bases, capsys):
    folder, model = copied(version="0.2.2"), load_model(bases["bert"])
    with pytest.raises(UserError, match="another backbone: model_type was 'bert' and is now 'llama'"):
        load_adapter(load_model(bases["llama"]), folder)
    load_adapter(model, folder)
    assert "release 0.2.2 of the adapters library" in capsys.readouterr().err
    shutil.copytree(cases.FOLDER / "bert/par", folder.parent / "par")
    with pytest.raises(UserError, match="par, seq. Name one"):
        load_adapter(model, folder.parent)
    (folder / "adapter.safetensors").rename(folder / "pytorch_adapter.bin")
    with pytest.raises(UserError, match="pickles and are not read"):
        load_adapter(model, folder, load_as="again")


def test_the_command_evaluates_a_librarys_folder(copied, bases, tmp_path):
    folder = copied()
    for path in folder.glob("*_config.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "model_name": str(bases["bert"])}))
    data = tiny_tasks.write_data(tmp_path / "data", "single_label", dev=[{"text": "red", "label": x} for x in "xyz"])
    job = {"task": "classification", "model_name_or_path": folder, "dataset_name_or_path": data, "do_eval": True}
    assert runs.scores(runs.finetune(job, output_dir=tmp_path / "run", threads=1))["eval_accuracy"] == 1 / 3
