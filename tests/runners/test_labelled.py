import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_trainers import UserError, add_head, add_lora, load_model
from paddle_trainers.checkpoint import contents, task_files
from paddle_trainers.cli.main import main
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.models.head_spec import own_pooling
from paddle_trainers.models.tensors import assign
from paddle_trainers.runners import labelled
from paddle_trainers.runners.choice import choose_path
from paddle_trainers.runners.options import ForwardOptions
from tests import runs, tiny, tiny_tasks
from tests.references import task_cases as cases

RECORDED = json.loads((Path(cases.__file__).parent / "tasks.json").read_text())


def outputs_and_gradients(model, name, fast, **settings):
    rows = Sequences.of(cases.batch(name), None)
    options = ForwardOptions(**settings)
    outputs = labelled.run_fast(model, rows, options)[0] if fast else labelled.run_stock(model, rows, options, 9)
    paddle.autograd.backward(outputs, paddle.to_tensor(cases.probe(outputs.shape)))
    gradients = {path: p.grad.numpy() for path, p in model.named_parameters() if p.grad is not None}
    model.clear_gradients()
    return outputs.numpy(), gradients


def assert_same(first, second):
    np.testing.assert_allclose(first[0], second[0], atol=1e-5)
    assert first[1].keys() == second[1].keys()
    for path, gradient in first[1].items():
        np.testing.assert_allclose(gradient, second[1][path], atol=5e-5, rtol=1e-4, err_msg=path)


def logits(model, name="bert"):
    return model(**cases.batch(name)).numpy()


@pytest.mark.parametrize("name", cases.MODELS)
def test_both_paths_give_the_outputs_and_gradients_of_transformers(name, tmp_path):
    model = load_model(cases.MODELS[name](tmp_path))
    outputs, gradients = stock = outputs_and_gradients(model, name, fast=False)
    np.testing.assert_allclose(outputs, RECORDED[name]["outputs"], atol=1e-5)
    norms = sorted(np.linalg.norm(gradient) for gradient in gradients.values() if gradient.ndim == 2)
    np.testing.assert_allclose(norms, RECORDED[name]["gradient_norms"], rtol=2e-4, atol=1e-5)
    assert choose_path(model).fast == (not name.startswith(("qwen2", "mistral")))
    if choose_path(model).fast:
        assert_same(outputs_and_gradients(model, name, fast=True), stock)


@pytest.mark.parametrize("name", cases.MODELS)
def test_export_writes_what_transformers_wrote(name, tmp_path):
    source, run, target = cases.MODELS[name](tmp_path / "source"), tmp_path / "run", tmp_path / "export"
    run.mkdir()
    contents.save_weights(load_model(source), run, 0)
    (tiny if "hidden_act" not in (source / "config.json").read_text() else tiny_tasks).write_tokenizer(run)
    assert main(["export", str(run), "--to", str(target)]) == 0
    assert runs.weight_gap(source, target) == 0
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (source, target))
    assert all(after[key] == before[key] for key in before.keys() - {"id2label", "use_cache"})
    assert own_pooling(target) == own_pooling(source)
    np.testing.assert_array_equal(logits(load_model(target), name), logits(load_model(source), name))


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_lora_trains_the_head_whole_on_either_path_and_reloads(name, tmp_path):
    model = add_lora(add_head(load_model(cases.MODELS[name](tmp_path / "base")), "multi_label", "xy", seed=3))
    for path, parameter in model.named_parameters():
        if "lora_B" in path:
            assign(parameter, cases.probe(parameter.shape) * 0.1)
    stock = outputs_and_gradients(model, name, fast=False)
    assert {path.startswith("heads.") for path in stock[1] if "lora_" not in path} == {True}
    assert not any("lora_" in path for path in stock[1] if path.startswith("heads."))
    assert_same(outputs_and_gradients(model, name, fast=True, recompute=True), stock)
    contents.save_weights(model, tmp_path, 0)
    again = load_model(tmp_path)
    assert again.labels == ["x", "y"]
    np.testing.assert_array_equal(logits(again, name), logits(model, name))


def test_recomputing_repeats_the_dropout(tmp_path):
    rates = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}
    model, results = load_model(tiny_tasks.write_encoder(tmp_path, "BertForQuestionAnswering", **rates)), []
    still = outputs_and_gradients(model, "bert", fast=True)
    model.train()
    for recompute in (False, True):
        np.random.seed(0)
        results.append(outputs_and_gradients(model, "bert", fast=True, recompute=recompute))
    assert_same(*results)
    assert np.abs(results[0][0] - still[0]).max() > 0.05


@pytest.mark.parametrize("tied", [True, False])
def test_yes_no_is_the_difference_of_two_logits(tied, tmp_path):
    source = tiny.write_model(tmp_path / "base", tie_word_embeddings=tied)
    batch, model = cases.batch("llama"), add_head(load_model(source), "yes_no", tokens=[7, 9])
    whole = load_model(source)(paddle.to_tensor(batch["input_ids"]))[0].numpy()[range(3), [6, 1, 4]]
    np.testing.assert_allclose(logits(model, "llama")[:, 0], whole[:, 7] - whole[:, 9], atol=1e-5)
    assert_same(outputs_and_gradients(model, "llama", fast=True), outputs_and_gradients(model, "llama", fast=False))
    for name, write in {"run": lambda to: contents.save_weights(model, to, 0), "export": None}.items():
        (folder := tmp_path / name).mkdir()
        write(folder) if write else task_files.write_transformers(model, folder)
        np.testing.assert_array_equal(logits(load_model(folder), "llama"), logits(model, "llama"))
    assert runs.weight_gap(source, tmp_path / "export") == 0


@pytest.mark.parametrize("name", ["roberta", "llama"])
def test_padding_on_the_left_changes_nothing(name, tmp_path):
    model, batch = load_model(cases.MODELS[name](tmp_path)), cases.batch(name)
    shifts = (batch["attention_mask"] == 0).sum(axis=1)
    left = {key: np.stack(list(map(np.roll, value, shifts))) for key, value in batch.items()}
    np.testing.assert_allclose(model(**left).numpy(), logits(model, name), atol=1e-5)


def test_a_model_keeps_several_named_heads(tmp_path):
    source = tiny_tasks.write_encoder(tmp_path / "base")
    model = add_head(add_head(load_model(source), "single_label", "abc", name="topic"), "span", name="qa")
    pooler = load_file(str(source / "model.safetensors"))["pooler.dense.weight"]
    np.testing.assert_array_equal(model.heads["topic"].layers[0].weight.numpy(), pooler.T)
    contents.save_weights(model, tmp_path, 0)
    again = load_model(tmp_path)
    assert logits(again).shape == (3, 7, 2)
    for one in (model, again):
        one.use_head("topic")
    np.testing.assert_array_equal(logits(again), logits(model))
    with pytest.raises(UserError, match="Did you mean 'topic'"):
        model.use_head("topik")


def test_a_head_that_transformers_lacks_is_exported_beside_the_backbone(tmp_path, capsys):
    source, model = (source := tiny_tasks.write_encoder(tmp_path / "base")), load_model(source)
    task_files.write_transformers(add_head(model, "regression", depth=3, pooling="mean"), tmp_path)
    assert "head.safetensors" in capsys.readouterr().err
    assert runs.weight_gap(source, tmp_path) == 0
    np.testing.assert_array_equal(logits(load_model(tmp_path)), logits(model))


def test_a_folder_of_paddlenlp_loads(tmp_path):
    from paddlenlp import transformers

    for cls in (transformers.BertForSequenceClassification, transformers.BertForQuestionAnswering):
        theirs = cls(transformers.BertConfig(**{**tiny_tasks.CONFIG, "use_cache": False, "initializer_range": 0.2}))
        theirs.eval()
        theirs.save_pretrained(str(folder := tmp_path / cls.__name__))
        wanted = theirs(**{key: paddle.to_tensor(value) for key, value in cases.batch("bert").items()})
        wanted = paddle.stack(wanted, -1) if isinstance(wanted, tuple) else wanted
        np.testing.assert_allclose(logits(load_model(folder))[0], wanted[0].numpy(), atol=1e-5)


def test_a_hook_sends_the_model_to_the_stock_path(tmp_path):
    model = load_model(cases.MODELS["bert"](tmp_path))
    model.bert.encoder.layers[1].linear1.register_forward_post_hook(lambda *_: None)
    assert choose_path(model).stock_reason == "its layer encoder.layers.1.linear1 has a hook"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mpnet"}, "'mpnet' are not read"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_hidden_layers": 3}, "lacks 16"),
        ({"task_head": {"format_version": 2}}, "newer"),
        ({"task_head": {"format_version": 1}}, "damaged"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(changes, words, tmp_path):
    path = cases.MODELS["bert"](tmp_path) / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    with pytest.raises(UserError, match=words):
        load_model(tmp_path)


def test_a_classifier_without_its_pooler_is_refused(tmp_path):
    path = str(cases.MODELS["bert"](tmp_path) / "model.safetensors")
    save_file({k: v.copy() for k, v in load_file(path).items() if "pooler" not in k}, path, metadata={"format": "pt"})
    with pytest.raises(UserError, match="lacks 2"):
        load_model(tmp_path)


@pytest.mark.hub
def test_a_real_cross_encoder_gives_the_scores_of_transformers(tmp_path):
    data = tiny.write_data(tmp_path / "data", [], [], [{"query": cases.QUERY, "documents": cases.DOCUMENTS}])
    job = {"task": "reranker", "model_name_or_path": cases.CROSS_ENCODER, "dataset_name_or_path": data}
    run = runs.finetune(job, output_dir=tmp_path / "run", do_predict=True, threads=1, report_to="none")
    (record,) = runs.json_lines(run / "test_output.json")
    np.testing.assert_allclose(record["scores"], RECORDED["cross_encoder"], atol=1e-4)
