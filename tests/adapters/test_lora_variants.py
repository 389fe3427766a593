"""Each variant of LoRA against what peft computed for it: loaded from peft, and exported to it."""

import json

import pytest

from paddle_trainers import UserError, load_adapter, load_model, set_active_adapters
from paddle_trainers.models.tensors import unique_weights
from tests import runs
from tests.adapters import record_format_2 as format_2
from tests.faults import stop_at
from tests.models.decoder.test_against_transformers import each_path, loss_of
from tests.references import family_cases
from tests.references import lora_cases as cases

RECORDED = cases.recorded()


def peft_folder(root, case, **changes):
    record = RECORDED["from_peft"][case]
    base = family_cases.write_model(root / "base", cases.FROM_PEFT[case][0])
    return cases.write_adapter(root / "run", base, {**record, "config": record["config"] | changes})


def assert_exported_as_recorded(run, record, root):
    """peft read the same files, and gave these losses."""
    assert cases.export(run, root) == record["export"]
    for folder, recorded in {
        run: "adapter_loss",
        root / "adapter": "adapter_loss",
        root / "merged": "merged_loss",
    }.items():
        model = load_model(folder)
        assert loss_of(model, cases.rows(model.config.vocab_size)) == pytest.approx(record[recorded], abs=1e-4)


@pytest.mark.parametrize("case", cases.FROM_PEFT)
@each_path
def test_an_adapter_from_peft_has_its_loss_and_gradients(case, fast, tmp_path, capsys):
    record = RECORDED["from_peft"][case]
    model = load_model(peft_folder(tmp_path, case))
    loss = loss_of(model, cases.rows(record["vocab_size"]), fast=fast, backward=True)
    assert loss == pytest.approx(record["loss"], abs=2e-5)
    trained = [weight for weight in unique_weights(model).values() if not weight.stop_gradient]
    norms = sorted(float(weight.grad.norm()) for weight in trained)
    assert norms == pytest.approx(record["gradient_norms"], rel=1e-3)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("case", cases.FROM_PEFT)
def test_an_adapter_from_peft_goes_back_to_it(case, tmp_path):
    record = RECORDED["from_peft"][case]
    assert_exported_as_recorded(peft_folder(tmp_path, case), record, tmp_path)
    assert record["adapter_loss"] == pytest.approx(record["loss"], abs=1e-4)


@pytest.mark.parametrize("case", ["grown saved tables", "grown with lora"])
def test_an_adapter_from_peft_may_have_cut_off_spare_rows(case, tmp_path):
    """The adapter holds its tables, so it computes the same on a base model whose own are longer."""
    adapter = peft_folder(tmp_path, case)
    base = family_cases.recorded()[cases.FROM_PEFT[case][0]]
    shapes = {name: [300 if size == 258 else size for size in shape] for name, shape in base["shapes"].items()}
    family_cases.write_folder(tmp_path / "base", {**base["config"], "vocab_size": 300}, shapes)
    assert load_model(adapter).config.vocab_size == cases.GROWN_SIZE
    assert_exported_as_recorded(adapter, RECORDED["from_peft"][case], tmp_path)


@pytest.mark.parametrize("case", cases.TO_PEFT)
def test_a_run_is_exported_to_peft(case, tmp_path, capsys):
    run = cases.train(case, tmp_path)
    assert "Running the fast path" in capsys.readouterr().out
    assert_exported_as_recorded(run, RECORDED["to_peft"][case], tmp_path)


@pytest.mark.parametrize(
    "init", ["pissa", "pissa_niter_4", "OLoRA", "astra", "lora_ga", "loftq", "corda", "unheard_of"]
)
def test_an_initialisation_that_may_have_changed_the_base_is_refused(init, tmp_path):
    with pytest.raises(UserError, match=f"init_lora_weights to '{init}'.*Merge it with peft"):
        load_model(peft_folder(tmp_path, "patterns", init_lora_weights=init))


@pytest.mark.parametrize("changes", [{"bias": "all"}, {"use_qalora": True}, {"arrow_config": {"top_k": 2}}])
def test_a_variant_that_computes_something_else_is_refused(changes, tmp_path):
    with pytest.raises(UserError, match=f"sets {next(iter(changes))}, a variant of LoRA"):
        load_model(peft_folder(tmp_path, "patterns", **changes))


def test_an_adapter_whose_base_has_moved_says_where_to_name_it(tmp_path):
    adapter = peft_folder(tmp_path, "patterns")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="does not exist. Set base_model_name_or_path in its adapter_config.json"):
        load_model(adapter)


def test_an_adapter_of_another_family_is_named_as_that(tmp_path):
    adapter = peft_folder(tmp_path, "patterns")
    family_cases.write_model(tmp_path / "base", "phi3")
    with pytest.raises(UserError, match=r"run has LoRA for model\.layers\.0\..*the model has no such layer"):
        load_model(adapter)


def test_a_run_with_every_variant_resumes_exactly(job, tmp_path):
    job |= {"lora": True, "use_dora": True, "rank_pattern": "v_proj=3", "modules_to_save": ["norm"], "save_steps": 2}
    job |= {"additional_special_tokens": ["river"], "lora_dropout": 0.1}
    unbroken = runs.finetune(job, output_dir=tmp_path / "unbroken")
    stop_at(3, job)
    resumed = runs.finetune(job)
    assert runs.curve(resumed, "loss") == runs.curve(unbroken, "loss")
    assert runs.weight_gap(resumed, unbroken) == 0
    assert json.loads((resumed / "lora_config.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("name", format_2.LORA_RUNS)
def test_a_run_of_format_2_still_opens(name, tmp_path, monkeypatch):
    case = format_2.LORA_RUNS[name]
    family_cases.write_model(tmp_path / "base", cases.TO_PEFT[case][0])
    monkeypatch.chdir(tmp_path)
    model = load_model(format_2.FOLDER / name)
    expected = RECORDED["to_peft"][case]["adapter_loss"]
    assert loss_of(model, cases.rows(model.config.vocab_size)) == pytest.approx(expected, abs=1e-4)


def test_a_named_adapter_of_format_2_still_opens(tiny_llama):
    model = set_active_adapters(load_adapter(load_model(tiny_llama), format_2.FOLDER / "named"), "a")
    assert loss_of(model) == pytest.approx(loss_of(format_2.with_named_dora(tiny_llama)), abs=1e-5)
    assert loss_of(model) != pytest.approx(loss_of(load_model(tiny_llama)), abs=1e-3)
