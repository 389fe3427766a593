"""Each family of decoders against what transformers computed: before training, and after export."""

import json

import numpy as np
import pytest

from paddle_trainers import load_model, load_tokenizer
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.data.batching.batches import Collator
from paddle_trainers.framework import paddle
from paddle_trainers.generation.generator import Generator
from paddle_trainers.models.families import family_of_model, model_types
from paddle_trainers.models.family import ModelKind
from paddle_trainers.models.tensors import unique_weights
from paddle_trainers.runners import causal_lm
from paddle_trainers.runners.choice import choose_path
from paddle_trainers.runners.options import ForwardOptions
from tests import runs
from tests.references import family_cases as cases
from tests.references.model_cases import REAL_GPT2, REAL_GPT2_TEXTS, train_and_export_real_gpt2

RECORDED = cases.recorded()
each_case = pytest.mark.parametrize("case", cases.CASES)
each_path = pytest.mark.parametrize("fast", [True, False], ids=["fast", "stock"])


def loss_of(model, rows=cases.ROWS, *, fast=True, backward=False):
    count = sum(label != -100 for row in rows for label in row["labels"])
    run = causal_lm.run_fast if fast else causal_lm.run_stock
    totals, _ = run(model, Collator(0)(rows), ForwardOptions(1 / count if backward else None))
    return totals.nll / count


def greedy_texts(model, prompts=cases.PROMPTS, *, fast=True):
    settings = GenerationSettings(tgt_length=cases.NEW_TOKENS, fast_path=fast)
    return Generator(model, settings, 0).generate(prompts, [])


def assert_gradients(model, expected, tolerance):
    family = family_of_model(model)
    gradients = {name: weight.grad for name, weight in unique_weights(model).items()}
    exported = family.to_torch_layout(gradients, family.architecture)
    assert exported.keys() == expected.keys()
    for name, (gradient, transposed) in exported.items():
        found = cases.gradient_summary(name, gradient.numpy().T if transposed else gradient.numpy())
        norm, _ = expected[name]
        assert found == pytest.approx(expected[name], abs=tolerance * norm + 1e-6), name


def test_every_family_has_a_case():
    assert {case["model_type"] for case in cases.CASES.values()} == set(model_types(ModelKind.DECODER))


@each_case
@each_path
def test_loss_gradients_and_greedy_text(case, fast, tmp_path, capsys):
    model = load_model(cases.write_model(tmp_path, case))
    assert choose_path(model).fast
    assert loss_of(model, fast=fast, backward=True) == pytest.approx(RECORDED[case]["loss"], abs=1e-5)
    assert_gradients(model, RECORDED[case]["gradients"], 2e-4)
    assert greedy_texts(model, fast=fast) == RECORDED[case]["texts"]
    assert capsys.readouterr().err == ""


@each_case
def test_exports_are_those_that_transformers_and_peft_read(case, tmp_path, capsys):
    recorded = RECORDED[case]
    cases.train_and_export(cases.write_model(tmp_path / "base", case), tmp_path)
    printed = capsys.readouterr()
    assert printed.out.count("Running the fast path") == 2
    assert printed.err == ""
    assert json.loads((tmp_path / "full" / "config.json").read_text()) == recorded["exported_config"]
    for folder in ("full", "merged"):
        shapes = {name: list(array.shape) for name, array in runs.weights(tmp_path / folder).items()}
        assert shapes == recorded["shapes"]
    for folder, run in {"full": "full-run", "merged": "lora-run", "adapter": "lora-run"}.items():
        assert abs(recorded[folder]["loss"] - recorded["loss"]) > 1e-3
        for model in (load_model(tmp_path / folder), load_model(tmp_path / run)):
            assert loss_of(model) == pytest.approx(recorded[folder]["loss"], abs=1e-4)
            assert greedy_texts(model) == recorded[folder]["texts"]


@each_case
@pytest.mark.parametrize("kind", cases.HEADS)
def test_a_head_is_exported_to_its_class_or_else_beside_the_backbone(case, kind, tmp_path):
    recorded = RECORDED[case]["heads"][kind]
    model = cases.export_with_head(cases.write_model(tmp_path / "base", case), kind, tmp_path / "head")
    assert json.loads((tmp_path / "head" / "config.json").read_text())["architectures"] == [recorded["architecture"]]
    ids = paddle.to_tensor(cases.PROMPTS[:1])
    if recorded["architecture"].endswith("Model"):
        outputs = model.backbone(ids)[0]
    else:
        outputs = model(ids)[..., 0] if kind == "span" else model(ids)
    assert outputs.numpy().ravel()[:3] == pytest.approx(recorded["outputs"], abs=1e-4)
    np.testing.assert_allclose(load_model(tmp_path / "head")(ids).numpy(), model(ids).numpy(), atol=1e-6)


@pytest.mark.hub
def test_the_real_gpt2(tmp_path):
    recorded = RECORDED[REAL_GPT2]
    texts = [load_tokenizer(REAL_GPT2).encode(text)["input_ids"] for text in REAL_GPT2_TEXTS]
    assert texts == recorded["ids"]
    rows = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in texts]
    model = load_model(REAL_GPT2)
    assert loss_of(model, rows, backward=True) == pytest.approx(recorded["loss"], abs=1e-4)
    assert_gradients(model, recorded["gradients"], 2e-3)
    assert greedy_texts(model, texts) == recorded["texts"]

    exported = load_model(train_and_export_real_gpt2(tmp_path))
    assert abs(recorded["full"]["loss"] - recorded["loss"]) > 5e-4
    assert loss_of(exported, rows) == pytest.approx(recorded["full"]["loss"], abs=1e-4)
    assert greedy_texts(exported, texts) == recorded["full"]["texts"]
