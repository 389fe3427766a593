import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_trainers import UserError, add_adapter, add_head, load_model
from paddle_trainers.checkpoint.export import write_transformers
from paddle_trainers.cli.main import main
from paddle_trainers.framework import paddle
from paddle_trainers.models import families
from paddle_trainers.models.config import context_length, longest_input
from paddle_trainers.models.families import family_of, family_of_model, model_types
from paddle_trainers.models.family import ModelKind
from paddle_trainers.models.tensors import unique_weights
from paddle_trainers.runners.choice import choose_path
from tests import runs, tiny, tiny_seq2seq, tiny_tasks

# A Llama under another name, whose files call the layers of the feed-forward otherwise.
VICUNA_FILE = """
from paddle_trainers.models.decoder.family import DecoderFamily
from paddle_trainers.models.weight_names import NameTable


class VicunaFamily(DecoderFamily):
    model_type = "vicuna"
    class_prefix = "Vicuna"
    layer_names = NameTable({"layers.*.mlp": "layers.*.feed_forward"})


FAMILY = VicunaFamily()
"""


@pytest.fixture
def vicuna(tmp_path, monkeypatch):
    """A model's folder, while one more file is in the package of families."""
    (tmp_path / "families").mkdir()
    (tmp_path / "families" / "vicuna.py").write_text(VICUNA_FILE)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path / "families")])
    families.supported_families.cache_clear()
    folder = tiny.write_model(tmp_path / "vicuna", model_type="vicuna", architectures=["VicunaForCausalLM"])
    weights = {name.replace("mlp", "feed_forward"): array for name, array in tiny.random_weights(tiny.CONFIG).items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    yield folder
    families.supported_families.cache_clear()
    sys.modules.pop(f"{families.__name__}.vicuna", None)


def test_a_new_family_loads_trains_and_exports_with_one_new_file(vicuna, job, tmp_path):
    assert "vicuna" in model_types(ModelKind.DECODER)
    assert choose_path(load_model(vicuna)).fast
    run = runs.finetune(job, model_name_or_path=vicuna, lora=True)
    as_llama = runs.finetune(job, output_dir=tmp_path / "llama", lora=True)
    assert runs.curve(run, "loss") == pytest.approx(runs.curve(as_llama, "loss"), rel=1e-5)

    assert main(["export", str(run), "--to", str(tmp_path / "merged")]) == 0
    assert runs.weights(tmp_path / "merged").keys() == runs.weights(vicuna).keys()
    config = json.loads((tmp_path / "merged" / "config.json").read_text())
    assert (config["model_type"], config["architectures"]) == ("vicuna", ["VicunaForCausalLM"])

    assert main(["export", str(run), "--to", str(tmp_path / "peft"), "--adapter"]) == 0
    assert "base_model.model.model.layers.0.feed_forward.up_proj.lora_A.weight" in runs.weights(tmp_path / "peft")
    ids = paddle.to_tensor([[5, 6, 7]])
    for folder in ("merged", "peft"):
        np.testing.assert_allclose(load_model(tmp_path / folder)(ids)[0], load_model(run)(ids)[0], atol=1e-4)


def test_a_new_family_takes_adapters_and_task_heads(vicuna, job, tmp_path):
    add_adapter(load_model(vicuna), "new")
    data = tiny_tasks.write_data(tmp_path / "data", "single_label")
    settings = {key: value for key, value in job.items() if key != "tgt_length"}
    runs.finetune(settings, task="classification", model_name_or_path=vicuna, dataset_name_or_path=data, max_steps=1)
    write_transformers(add_head(load_model(vicuna), "regression"), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["VicunaForSequenceClassification"]
    assert load_model(tmp_path).head.spec.kind == "regression"


def test_a_config_is_read_and_its_family_asked_without_paddle(tiny_llama):
    code = f"""
import sys
from pathlib import Path
from paddle_trainers.models.config import longest_input, read_model_config
from paddle_trainers.models.families import family_of
from paddle_trainers.models.head_spec import heads_in

settings = read_model_config(Path({str(tiny_llama)!r}))
assert family_of(settings).is_decoder and longest_input(settings) == 512 and not heads_in(settings, Path())[0]
assert "paddle" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_family_has_its_kind():
    assert {"llama", "mistral", "qwen2"} <= set(model_types(ModelKind.DECODER))
    assert {"bert", "roberta", "xlm-roberta"} <= set(model_types(ModelKind.ENCODER))
    assert {"bart", "t5"} <= set(model_types(ModelKind.ENCODER_DECODER))
    assert sorted(model_types()) == sorted(families.supported_families())
    assert not family_of({"model_type": "t5"}).takes_heads


def test_any_other_model_gets_the_fallback():
    assert family_of({"model_type": "mbart", "is_encoder_decoder": True}).is_encoder_decoder
    for family in (family_of({"model_type": "gpt"}), family_of_model(paddle.nn.Linear(2, 2))):
        assert family.is_decoder
        assert not family.is_supported
        assert not family.takes_heads
        assert family.fast_path() is None
    with pytest.raises(UserError, match="'gpt' model cannot be exported; those of type .*llama"):
        family_of({"model_type": "gpt"}).check_exportable({})


@pytest.mark.parametrize(
    "write",
    [
        lambda to: tiny.write_model(to, tie_word_embeddings=False),
        lambda to: tiny_tasks.write_encoder(to, "RobertaModel", model_type="roberta"),
        lambda to: tiny_seq2seq.write_model(to, "flan"),
        lambda to: tiny_seq2seq.write_model(to, "bart"),
    ],
)
def test_every_weights_name_is_translated_there_and_back(write, tmp_path):
    model = load_model(write(tmp_path))
    family = family_of_model(model)
    for name in unique_weights(model):
        assert family.paddle_name(family.torch_name(name)) == name


@pytest.mark.parametrize(
    ("settings", "positions", "tokens"),
    [
        ({"model_type": "bert"}, 512, 512),
        ({"model_type": "roberta", "max_position_embeddings": 514}, 514, 512),
        ({"model_type": "xlm-roberta", "max_position_embeddings": 514, "pad_token_id": 0}, 514, 513),
        ({**tiny.CONFIG, "rope_scaling_type": "linear", "rope_scaling_factor": 2}, 1024, 1024),
        ({**tiny.CONFIG, "alibi": True}, None, None),
        ({"model_type": "t5"}, None, None),
    ],
)
def test_how_long_a_row_may_be(settings, positions, tokens):
    assert context_length(settings) == positions
    assert longest_input(settings) == tokens
