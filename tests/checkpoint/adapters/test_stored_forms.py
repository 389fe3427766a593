"""The texts here are those that release 0.1.0 stores. If one changes, its checkpoints no longer open or resume."""

import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from paddle_trainers import (
    Average,
    Fuse,
    Parallel,
    Stack,
    add_adapter,
    add_fusion,
    add_lora,
    load_model,
    save_adapter,
    set_active_adapters,
)
from paddle_trainers.adapters.manage import ensure_adapters
from paddle_trainers.checkpoint.adapters.identity import adapters_identity, lora_identity
from paddle_trainers.checkpoint.adapters.stored_forms import (
    config_from_json,
    config_kind,
    config_to_json,
    setup_from_json,
    setup_identity,
    setup_to_json,
)
from paddle_trainers.config.adapter_types import ADAPTER_PRESETS, FUSION_PRESETS, LoraConfig
from tests.adapters.record_format_1 import FOLDER, build

DEFAULT_LORA = "LoraConfig(rank=8, alpha=None, dropout=0.0, rslora=False, plus_scale=1.0, target_modules=())"


def test_the_identity_of_adapters(bases):
    model = load_model(bases["bert"])
    add_adapter(model, "a", "scaled_par_bn", reduction_factor={0: 8, "default": 2.5}, leave_out=[1])
    add_adapter(model, "idle")
    add_adapter(model, "l", "lora")
    add_fusion(model, Fuse("a", name="mix"), "static")
    set_active_adapters(model, ["l", "mix", Average("a", "a", weights=[1, 3])])
    assert adapters_identity(ensure_adapters(model)) == (
        "Stack('l', Fuse('a', name='mix'), Average('a', 'a', weights=[1.0, 3.0])) of {"
        f"'l': {DEFAULT_LORA}, "
        "'mix': FusionConfig(value=False, regularization=False, temperature=False, dropout_prob=None), "
        "'a': BottleneckConfig(mh_adapter=False, output_adapter=True, reduction_factor={'0': 8, 'default': 2.5}, "
        "non_linearity='relu', original_ln_before=False, is_parallel=True, scaling='learned', "
        "init_weights='mam_adapter', ln_before=False, ln_after=False, use_gating=False, dropout=0.0, leave_out=(1,))}"
    )


def test_the_identity_of_add_lora(bases):
    model = load_model(bases["llama"])
    assert lora_identity(model) == "off"
    add_lora(model, 2, rslora=True, target_modules=[r".*\.0\..*v_proj"])
    assert lora_identity(model) == "rank 2, scale 2.82843, on 1 layers"
    assert adapters_identity(ensure_adapters(model)) == (
        "'lora' of {'lora': LoraConfig(rank=2, alpha=4, dropout=0.0, rslora=True, plus_scale=1.0, "
        "target_modules=('layers.0.self_attn.v_proj',))}"
    )


def test_a_setup_as_json():
    setup = Stack("a", Parallel(Fuse("b", "c"), Average("d")))
    text = (
        '{"block": "Stack", "members": ["a", {"block": "Parallel", "members": ['
        '{"block": "Fuse", "members": ["b", "c"], "name": "b,c"}, '
        '{"block": "Average", "members": ["d"], "weights": [1.0]}]}]}'
    )
    assert json.dumps(setup_to_json(setup)) == text
    assert setup_from_json(json.loads(text)) == setup


@pytest.mark.parametrize("config", [*ADAPTER_PRESETS.values(), *FUSION_PRESETS.values()])
def test_a_config_survives_json(config):
    stored = json.loads(json.dumps(config_to_json(config)))
    assert config_from_json(config_kind(config), stored) == config


def test_the_index_is_written_as_in_format_1(bases, tmp_path):
    save_adapter(build(bases["bert"]), tmp_path, "mix")
    written = json.loads((tmp_path / "adapters.json").read_text())
    released = json.loads((FOLDER / "adapters.json").read_text())
    assert list(written) == list(released)
    for key in ("active", "parts", "backbone"):
        assert json.dumps(written[key]) == json.dumps(released[key])


def test_a_new_class_name_or_an_unset_new_option_changes_nothing():
    @dataclass(frozen=True)
    class RenamedConfig(LoraConfig):
        new_option: bool = False

    class RenamedStack(Stack):
        pass

    identity = setup_identity(RenamedStack("a", "a"), {"a": RenamedConfig()})
    assert identity == f"Stack('a', 'a') of {{'a': {DEFAULT_LORA}}}"
    assert config_to_json(RenamedConfig(new_option=True))["new_option"] is True


def test_reading_what_a_folder_holds_imports_no_paddle():
    code = (
        "import sys, pathlib\n"
        "from paddle_trainers.checkpoint.adapters import index, lora_folder\n"
        "assert list(index.read_saved(pathlib.Path(sys.argv[1])).modules) == ['a', 'b', 'mix']\n"
        "assert 'paddle' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, FOLDER], check=True)
