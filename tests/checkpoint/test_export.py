"""Exports of encoder-decoders and task models. Those of causal models are in tests/cli/test_export.py."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_trainers import add_head, load_model
from paddle_trainers.checkpoint import export
from paddle_trainers.checkpoint.contents import save_weights
from paddle_trainers.checkpoint.export import transformers_files
from paddle_trainers.cli.main import main
from paddle_trainers.models.head_spec import own_pooling
from tests import runs, tiny, tiny_seq2seq, tiny_tasks
from tests.checkpoint.support import seq2seq_logits, task_outputs
from tests.references import task_cases

SOURCES = {
    "flan": lambda to: tiny_seq2seq.write_model(to, "flan"),
    "bart": lambda to: tiny_seq2seq.write_model(to, "bart"),
    "bert": task_cases.MODELS["bert"],
    "bert_mean": task_cases.MODELS["bert_mean"],
    "llama_span": task_cases.MODELS["llama_span"],
}


def read(path):
    return json.loads(path.read_text())


def export_through_a_run(source, tmp_path, dtype="float32"):
    run = tmp_path / "run"
    run.mkdir()
    save_weights(load_model(source, dtype=dtype), run, 0)
    for path in source.glob("tokenizer*"):
        (run / path.name).write_bytes(path.read_bytes())
    assert main(["export", str(run), "--to", str(tmp_path / "export")]) == 0
    return tmp_path / "export"


@pytest.mark.parametrize("kind", tiny_seq2seq.CONFIGS)
def test_an_encoder_decoder_gives_back_the_files_of_transformers(kind, tmp_path):
    source = tiny_seq2seq.write_model(tmp_path / "source", kind)
    export.write_transformers(load_model(source), tmp_path)
    assert runs.weight_gap(source, tmp_path) == 0
    config = read(tmp_path / "config.json") | read(tmp_path / "generation_config.json")
    assert config.items() >= tiny_seq2seq.CONFIGS[kind].items()


def test_an_untied_bart_has_each_stacks_embedding(tmp_path):
    model = load_model(tiny_seq2seq.write_model(tmp_path / "source", "bart", tie_word_embeddings=False))
    export.write_transformers(model, tmp_path)
    assert runs.weights(tmp_path).keys() >= {"lm_head.weight", "model.decoder.embed_tokens.weight"}
    assert read(tmp_path / "config.json")["tie_word_embeddings"] is False
    np.testing.assert_array_equal(seq2seq_logits(load_model(tmp_path)), seq2seq_logits(model))


@pytest.mark.parametrize("case", task_cases.MODELS)
def test_a_task_model_gives_back_the_files_of_transformers(case, tmp_path):
    source = task_cases.MODELS[case](tmp_path / "source")
    target = export_through_a_run(source, tmp_path)
    assert runs.weight_gap(source, target) == 0
    before = read(source / "config.json")
    after = read(target / "config.json")
    assert all(after[key] == before[key] for key in before.keys() - {"id2label", "use_cache"})
    assert own_pooling(target) == own_pooling(source)
    np.testing.assert_array_equal(task_outputs(load_model(target), case), task_outputs(load_model(source), case))


def test_a_head_that_transformers_lacks_is_exported_beside_the_backbone(tmp_path, capsys):
    source = tiny_tasks.write_encoder(tmp_path / "base")
    model = add_head(load_model(source), "regression", depth=3, pooling="mean")
    export.write_transformers(model, tmp_path)
    assert "head.safetensors" in capsys.readouterr().err
    assert runs.weight_gap(source, tmp_path) == 0
    np.testing.assert_array_equal(task_outputs(load_model(tmp_path), "bert"), task_outputs(model, "bert"))


@pytest.mark.parametrize(
    "changes", [{}, {"tie_word_embeddings": False}, {"model_type": "mistral", "tie_word_embeddings": False}]
)
def test_a_yes_no_model_is_exported_as_its_language_model(changes, tmp_path):
    source = tiny.write_model(tmp_path / "base", **changes)
    export.write_transformers(add_head(load_model(source), "yes_no", tokens=[7, 9]), tmp_path)
    assert runs.weight_gap(source, tmp_path) == 0
    assert read(tmp_path / "config.json")["architectures"][0].endswith("ForCausalLM")
    assert load_model(tmp_path).head.spec.tokens == (7, 9)


@pytest.mark.parametrize("case", SOURCES)
def test_every_kind_of_model_is_written_in_shards(case, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers_files, "SHARD_BYTES", 20_000)
    source = SOURCES[case](tmp_path / "source")
    target = export_through_a_run(source, tmp_path)
    original = runs.weights(source)
    index = read(target / "model.safetensors.index.json")
    assert index["weight_map"].keys() == original.keys()
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in original.values())
    assert len(set(index["weight_map"].values())) > 1
    for name, filename in index["weight_map"].items():
        shard = load_file(target / filename)
        assert np.array_equal(shard[name], original[name])
        assert len(shard) == 1 or sum(array.nbytes for array in shard.values()) <= 20_000
    assert load_model(target).base_digest == load_model(source).base_digest


@pytest.mark.parametrize(("dtype", "numpy_type"), [("bfloat16", ml_dtypes.bfloat16), ("float16", np.float16)])
@pytest.mark.parametrize("case", SOURCES)
def test_every_kind_of_model_keeps_a_stored_half_precision(case, dtype, numpy_type, tmp_path):
    source = SOURCES[case](tmp_path / "source")
    target = export_through_a_run(source, tmp_path, dtype)
    assert read(target / "config.json")["torch_dtype"] == dtype
    written = runs.weights(target)
    for name, array in runs.weights(source).items():
        assert written[name].tobytes() == array.astype(numpy_type).tobytes(), name
