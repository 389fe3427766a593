import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_trainers import UserError, add_head, add_lora, load_model
from paddle_trainers.checkpoint import contents
from paddle_trainers.checkpoint.export import write_transformers
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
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
    stock = outputs_and_gradients(model, name, fast=False)
    outputs, gradients = stock
    np.testing.assert_allclose(outputs, RECORDED[name]["outputs"], atol=1e-5)
    norms = sorted(np.linalg.norm(gradient) for gradient in gradients.values() if gradient.ndim == 2)
    np.testing.assert_allclose(norms, RECORDED[name]["gradient_norms"], rtol=2e-4, atol=1e-5)
    assert choose_path(model).fast
    assert_same(outputs_and_gradients(model, name, fast=True), stock)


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
    model = load_model(tiny_tasks.write_encoder(tmp_path, "BertForQuestionAnswering", **rates))
    results = []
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
    batch = cases.batch("llama")
    model = add_head(load_model(source), "yes_no", tokens=[7, 9])
    whole = load_model(source)(paddle.to_tensor(batch["input_ids"]))[0].numpy()[range(3), [6, 1, 4]]
    np.testing.assert_allclose(logits(model, "llama")[:, 0], whole[:, 7] - whole[:, 9], atol=1e-5)
    assert_same(outputs_and_gradients(model, "llama", fast=True), outputs_and_gradients(model, "llama", fast=False))
    for name in ("run", "export"):
        (tmp_path / name).mkdir()
    contents.save_weights(model, tmp_path / "run", 0)
    write_transformers(model, tmp_path / "export")
    for name in ("run", "export"):
        np.testing.assert_array_equal(logits(load_model(tmp_path / name), "llama"), logits(model, "llama"))
    assert runs.weight_gap(source, tmp_path / "export") == 0


def test_yes_no_reads_a_head_that_does_not_say_how_it_is_stored(tmp_path):
    source = tiny.write_model(tmp_path, model_type="mistral", tie_word_embeddings=False, sliding_window=None)
    model = add_head(load_model(source), "yes_no", tokens=[7, 9])
    ids = paddle.to_tensor([[5, 6, 7]])
    last = load_model(source)(ids)[0].numpy()[0, -1]
    assert model(ids).item() == pytest.approx(last[7] - last[9], abs=1e-5)


@pytest.mark.parametrize("name", ["roberta", "llama"])
def test_padding_on_the_left_changes_nothing(name, tmp_path):
    model = load_model(cases.MODELS[name](tmp_path))
    batch = cases.batch(name)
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


def test_a_hook_sends_the_model_to_the_stock_path(tmp_path):
    model = load_model(cases.MODELS["bert"](tmp_path))
    model.bert.encoder.layers[1].linear1.register_forward_post_hook(lambda *_: None)
    assert choose_path(model).stock_reason == "its layer encoder.layers.1.linear1 has a hook"


@pytest.mark.hub
def test_a_real_cross_encoder_gives_the_scores_of_transformers(tmp_path):
    data = tiny.write_data(tmp_path / "data", [], [], [{"query": cases.QUERY, "documents": cases.DOCUMENTS}])
    job = {"task": "reranker", "model_name_or_path": cases.CROSS_ENCODER, "dataset_name_or_path": data}
    run = runs.finetune(job, output_dir=tmp_path / "run", do_predict=True, threads=1, report_to="none")
    (record,) = runs.json_lines(run / "test_output.json")
    np.testing.assert_allclose(record["scores"], RECORDED["cross_encoder"], atol=1e-4)
