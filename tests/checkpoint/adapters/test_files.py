import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from paddle_trainers import (
    Fuse,
    UserError,
    add_adapter,
    add_fusion,
    add_head,
    add_lora,
    load_adapter,
    load_model,
    save_adapter,
    set_active_adapters,
)
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.checkpoint import contents
from paddle_trainers.models.tensors import assign
from tests import tiny
from tests.adapters.record_format_1 import FOLDER, build
from tests.adapters.support import assert_close, randomise, states
from tests.references import adapter_cases as cases
from tests.references.task_cases import probe


@pytest.mark.parametrize("kind", cases.MODELS)
@pytest.mark.parametrize("preset", ["double_seq_bn", "lora"])
def test_an_adapter_is_saved_and_loaded_by_name(kind, preset, bases, tmp_path):
    model = randomise(add_adapter(add_adapter(load_model(bases[kind]), "other"), "mine", preset))
    save_adapter(set_active_adapters(model, "mine"), tmp_path, "mine")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter-mine.safetensors", "adapters.json"]
    renamed = set_active_adapters(load_adapter(load_model(bases[kind]), tmp_path, load_as="new"), "new")
    for again in (renamed, load_model(tmp_path)):
        assert_close(states(again), states(model), 0)
    with pytest.raises(UserError, match="not an empty folder"):
        save_adapter(model, tmp_path, "other")


def test_a_fusion_brings_its_members_and_its_head(bases, tmp_path):
    model = add_adapter(add_adapter(add_head(load_model(bases["llama"]), "single_label", "xy", name="mix"), "a"), "b")
    save_adapter(set_active_adapters(randomise(add_fusion(model, Fuse("a", "b", name="mix"))), "mix"), tmp_path, "mix")
    again = set_active_adapters(load_adapter(load_model(bases["llama"]), tmp_path), "mix")
    assert again.labels == ["x", "y"]
    assert_close(again(**cases.batch("llama")), model(**cases.batch("llama")), 0)


def test_a_lora_run_loads_by_the_same_call(bases, tmp_path):
    run = add_lora(add_head(load_model(bases["llama"]), "regression"), 2)
    for parameter in (x for x in run.parameters() if not x.stop_gradient):
        assign(parameter, 0.2 * probe(parameter.shape))
    contents.save_weights(run, tmp_path, 0)
    model = set_active_adapters(load_adapter(load_model(bases["llama"]), tmp_path, load_as="old"), "old")
    assert_close(model(**cases.batch("llama")), run(**cases.batch("llama")), 0)


def test_a_folder_of_format_1_still_opens(bases):
    model = set_active_adapters(load_adapter(load_model(bases["bert"]), FOLDER), "mix")
    assert_close(model(**cases.batch("bert")), build(bases["bert"])(**cases.batch("bert")))


def edited(change):
    def edit(folder):
        index = json.loads((folder / "adapters.json").read_text())
        (folder / "adapters.json").write_text(json.dumps(index | change(index)))

    return edit


def drop_a_tensor(file):
    def drop(folder):
        save_file(dict(list(load_file(str(folder / file)).items())[1:]), str(folder / "new"))
        (folder / "new").replace(folder / file)

    return drop


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (drop_a_tensor("fusion-mix.safetensors"), "'mix'. lacks 1 of"),
        (drop_a_tensor("head-mix.safetensors"), "the head 'mix'. lacks 1 of"),
        (lambda folder: Path.unlink(folder / "adapter-b.safetensors"), "Cannot read the weights in .*adapter-b"),
        (edited(lambda index: {"parts": {"../a": index["parts"]["a"]}}), "'../a' cannot name"),
        (edited(lambda index: {"format_version": 3}), "newer paddle-trainers"),
        (edited(lambda index: {"parts": 3}), "is damaged"),
        (lambda folder: Path.unlink(folder / "adapters.json"), "holds no adapter"),
    ],
)
def test_a_damaged_folder_is_refused_and_leaves_no_trace(damage, words, bases, tmp_path):
    damage(folder := shutil.copytree(FOLDER, tmp_path / "copy"))
    model = load_model(bases["bert"])
    with pytest.raises(UserError, match=words):
        load_adapter(model, folder)
    assert adapters_of(model) is None and not model.heads


def test_another_version_gets_a_notice(bases, tmp_path, capsys):
    edited(lambda index: {"paddle_trainers_version": "0.0.1"})(folder := shutil.copytree(FOLDER, tmp_path / "copy"))
    load_adapter(load_model(bases["bert"]), folder, "a")
    assert "written by paddle-trainers 0.0.1" in capsys.readouterr().err


def test_other_weights_of_the_same_shape_are_another_backbone(bases, tmp_path):
    save_adapter(add_adapter(load_model(bases["llama"]), "a"), tmp_path / "a", "a")
    with pytest.raises(UserError, match="belong to another backbone: digest was"):
        load_adapter(load_model(tiny.write_model(tmp_path / "other", seed=1)), tmp_path / "a")
    for name, words in {"../a": "cannot name", "aa": "Did you mean 'a'"}.items():
        with pytest.raises(UserError, match=words):
            load_adapter(load_model(bases["llama"]), tmp_path / "a", name)
