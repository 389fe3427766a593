"""The choice of dtype, and the logit gap."""

import json
import re
import shutil
import weakref

import ml_dtypes
import numpy as np
import pytest
from gguf import GGUFReader
from safetensors.numpy import save_file

from paddle_trainers import UserError, export, load_model
from paddle_trainers.checkpoint import loading
from paddle_trainers.checkpoint.export.probe import probe_rows
from paddle_trainers.cli.main import main
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from tests import tiny, tiny_seq2seq
from tests.checkpoint.export.support import logits, lora_run, published_in
from tests.references import task_cases
from tests.runs import finetune, weights


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return published_in("bfloat16", tiny.write_model(tmp_path_factory.mktemp("base")))


def distance(first, second):
    """Between the models of two folders, as the result defines it."""
    rows = probe_rows(TextTokenizer.from_folder(second), tiny.CONFIG)
    models = (load_model(first), load_model(second))
    differences = np.concatenate([logits(models[0], row) - logits(models[1], row) for row in rows])
    return np.sqrt(differences.var(axis=1).mean())


def test_a_clear_tuning_gets_its_bases_precision_and_the_true_gap(base, tmp_path, capsys):
    run = lora_run(base, tmp_path / "run", strength=0.1)
    exact = export(run, tmp_path / "exact", dtype="float32")
    assert (exact.dtype, exact.logit_gap, exact.fallback_reason) == ("float32", 0, None)

    result = export(run, tmp_path / "out")
    assert (result.path, result.dtype, result.fallback_reason) == (tmp_path / "out", "bfloat16", None)
    assert result.logit_gap == pytest.approx(distance(run, result.path), rel=1e-3)
    assert result.tuning_effect == pytest.approx(distance(run, base), rel=1e-3)
    assert json.loads((result.path / "config.json").read_text())["torch_dtype"] == "bfloat16"
    written = weights(result.path)
    for name, array in weights(exact.path).items():
        assert written[name].tobytes() == array.astype(ml_dtypes.bfloat16).tobytes()
    assert capsys.readouterr() == ("", "")

    assert main(["export", str(run), "--to", str(tmp_path / "gguf"), "--format", "gguf"]) == 0
    printed = capsys.readouterr().out
    assert f"bfloat16, with a logit gap of {result.logit_gap:.2g}. The tuning moved the logits by" in printed
    assert "the export keeps what was learnt" in printed


@pytest.mark.parametrize("format", ["transformers", "gguf"])
def test_a_faint_tuning_stays_in_float32_with_one_model_in_memory(format, base, tmp_path, monkeypatch):
    run = lora_run(base, tmp_path / "run", strength=1e-4)
    load = loading._load_whole_model
    loaded = []

    def load_alone(*arguments):
        assert [each() for each in loaded] == [None] * len(loaded)
        model = load(*arguments)
        loaded.append(weakref.ref(model.llama.layers[0]))
        return model

    monkeypatch.setattr(loading, "_load_whole_model", load_alone)
    result = export(run, tmp_path / "out", format=format)
    monkeypatch.undo()
    assert len(loaded) == 3
    assert (result.dtype, result.logit_gap) == ("float32", 0)
    assert "Rounding to bfloat16 moves the logits by" in result.fallback_reason
    exact = export(run, tmp_path / "exact", format=format, dtype="float32")
    name = "model.gguf" if format == "gguf" else "model.safetensors"
    assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "exact" / name).read_bytes()
    assert exact.fallback_reason is None


def test_a_dtype_that_undoes_the_tuning_is_written_with_a_notice(base, tmp_path, capsys):
    result = export(lora_run(base, tmp_path / "run", strength=1e-5), tmp_path / "out", dtype="bf16")
    assert result.dtype == "bfloat16"
    assert result.logit_gap == pytest.approx(result.tuning_effect, rel=0.2)
    assert 90 < int(re.search(r"undoes about (\d+)%", capsys.readouterr().err)[1]) <= 100


def test_a_dtype_that_only_adds_noise_gets_none(tmp_path, capsys):
    run = lora_run(tiny.write_model(tmp_path / "base", hidden_size=64), tmp_path / "run", strength=0.003)
    result = export(run, tmp_path / "out", format="gguf", dtype="q8_0")
    assert result.logit_gap > 0.2 * result.tuning_effect
    assert capsys.readouterr().err == ""


def test_full_weights_are_weighed_against_their_base_if_that_is_still_there(job, base, tmp_path):
    own_base = shutil.copytree(base, tmp_path / "base")
    run = finetune(job, model_name_or_path=own_base, learning_rate=1e-2, max_steps=2, additional_special_tokens="<x>")
    result = export(run, tmp_path / "first")
    assert result.dtype == "bfloat16"
    assert result.tuning_effect > 10 * result.logit_gap > 0

    published_in("bfloat16", tiny.write_model(own_base, seed=1))
    assert "no logits of a base model" in export(run, tmp_path / "second").fallback_reason
    shutil.rmtree(own_base)
    assert "not on this machine" in export(run, tmp_path / "third").fallback_reason
    assert export(run, tmp_path / "fourth", dtype="bfloat16").logit_gap == result.logit_gap


def test_a_base_on_the_hub_is_not_downloaded_for_full_weights(job, tmp_path, monkeypatch):
    run = finetune(job, max_steps=1)
    settings = {"model_name_or_path": "org/absent", "revision": "0" * 40}
    monkeypatch.setattr("paddle_trainers.checkpoint.export.source.read_json_object", lambda _: settings)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("a connection was opened"))
    assert "not on this machine" in export(run, tmp_path / "out").fallback_reason
    assert "base_model: org/absent" in (tmp_path / "out" / "README.md").read_text()


def test_an_untuned_model_keeps_its_precision_only_if_that_is_exact(base, tmp_path):
    result = export(base, tmp_path / "same", format="gguf")
    assert (result.dtype, result.logit_gap) == ("bfloat16", 0)
    assert {tensor.tensor_type.name for tensor in GGUFReader(result.path).tensors} == {"BF16", "F32"}
    mislabelled = tiny.write_model(tmp_path / "mislabelled", torch_dtype="bfloat16")
    assert export(mislabelled, tmp_path / "out").dtype == "float32"


@pytest.mark.parametrize("format", ["transformers", "gguf"])
def test_a_weight_that_overflows_float16_is_refused(format, tmp_path):
    folder = tiny.write_model(tmp_path / "model", torch_dtype="float16")
    arrays = weights(folder)
    arrays["model.layers.1.mlp.up_proj.weight"][3, 5] = 7e4
    save_file(arrays, str(folder / "model.safetensors"), {"format": "pt"})
    with pytest.raises(UserError, match="layers.1.mlp.up_proj.weight has values that are too large for float16"):
        export(folder, tmp_path / "out", format=format, dtype="float16")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert export(folder, tmp_path / "out", format=format).fallback_reason == "A weight is too large for float16."


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_is_weighed_as_a_causal_model_is(kind, tmp_path):
    base = published_in("bfloat16", tiny_seq2seq.write_model(tmp_path / "base", kind))
    result = export(lora_run(base, tmp_path / "run", strength=0.3), tmp_path / "out")
    assert result.dtype == "bfloat16"
    assert result.tuning_effect > 10 * result.logit_gap > 0


@pytest.mark.parametrize("case", task_cases.MODELS)
def test_a_task_model_takes_a_dtype_and_shows_its_gap(case, tmp_path):
    source = task_cases.MODELS[case](tmp_path / "source")
    result = export(source, tmp_path / "out", dtype="float16")
    assert 0 < result.logit_gap < 0.01
    assert {array.dtype.name for array in weights(result.path).values()} == {"float16"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"run": object()}, "run must be a folder or a name, not object"),
        ({"format": "ggml"}, "format must be one of transformers, peft, gguf"),
        ({"dtype": "float8"}, "dtype must be one of float32, float16, bfloat16, q8_0"),
        ({"dtype": "q8_0"}, "one of GGUF's"),
        ({"format": "peft", "dtype": "float16"}, "written in float32"),
    ],
)
def test_a_wrong_choice_is_refused(keys, message, base, tmp_path):
    with pytest.raises(UserError, match=message):
        export(**{"run": base, "to": tmp_path / "out", **keys})
