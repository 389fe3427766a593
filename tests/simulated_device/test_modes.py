"""Every shipped GPU config, on simulated GPUs, against one device."""

import re
from typing import NamedTuple

import pytest

from paddle_trainers.cli.main import main
from tests.runs import curve, json_lines, results
from tests.simulated_device.scenarios import (
    BF16,
    FLOAT32,
    FP16,
    assert_follows,
    assert_same_weights,
    exported_weights,
    run_all,
    shipped,
    with_batch,
    write_llama,
)
from tests.tiny_preferences import write_pairs


class Mode(NamedTuple):
    config: str
    ranks: int
    data_ranks: int
    changes: dict

    @property
    def generates(self):
        return "pipeline_parallel_degree" not in self.changes


MODES = {
    "one device": Mode("llama_8b_stage2", 1, 1, {"sharding": ""}),
    "data parallel": Mode("llama_8b_stage2", 2, 2, {"sharding": ""}),
    "stage 1": Mode("llama_8b_stage2", 2, 2, {"sharding": "stage1"}),
    "stage 2": Mode("llama_8b_stage2", 2, 2, {}),
    "stage 3": Mode("llama_8b_stage3", 2, 2, {}),
    "tensor": Mode("llama_8b_tensor", 2, 1, {"tensor_parallel_degree": 2}),
    "pipeline": Mode("llama_8b_pipeline", 2, 1, {"pipeline_parallel_degree": 2}),
    "tensor and pipeline": Mode(
        "llama_8b_pipeline", 4, 1, {"pipeline_parallel_degree": 2, "tensor_parallel_degree": 2}
    ),
}
WITH_PREFERENCES = ("one device", "stage 2", "tensor")


def scenarios_of(mode, tied, untied, data):
    usual = with_batch(shipped(mode.config, untied, data, **mode.changes), mode.data_ranks)
    short = {"num_train_epochs": 1}
    generation = {"eval_with_do_generation": mode.generates, "min_new_tokens": int(mode.generates)}
    best = {"load_best_model_at_end": True, "best_step": 3}
    packed = {"zero_padding": True, "max_length": 96}
    return {
        "float32": {**usual, **FLOAT32, **generation, "model_name_or_path": tied},
        "bf16": {**usual, **BF16, **best},
        "resumed": {**usual, **BF16, **best, "stop_at": 4},
        "fp16 packed": {**usual, **FP16, **short, **packed, **generation, "amp_master_grad": True},
    }


def preference_scenarios(mode, model, pairs):
    usual = with_batch(shipped(mode.config, model, pairs, **mode.changes), mode.data_ranks)
    usual = {key: value for key, value in usual.items() if key != "tgt_length"} | {"max_steps": 3}
    return {"dpo": {**usual, **FLOAT32, "task": "dpo"}, "kto": {**usual, **BF16, "task": "kto"}}


class Launch(NamedTuple):
    root: object
    output: str


@pytest.fixture(scope="module")
def launch(gpu, tiny_data, tmp_path_factory):
    """Runs a mode's scenarios, once."""
    tied = write_llama(tmp_path_factory.mktemp("tied"))
    untied = write_llama(tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)
    pairs = write_pairs(tmp_path_factory.mktemp("pairs"), train=9)  # a rank has no row in the last step
    launched = {}

    def run(name):
        if name in launched:
            return launched[name]
        mode = MODES[name]
        root = tmp_path_factory.mktemp("mode")
        scenarios = scenarios_of(mode, tied, untied, tiny_data)
        if name in WITH_PREFERENCES:
            scenarios |= preference_scenarios(mode, untied, pairs)
        gpu.call(mode.ranks, run_all, scenarios, root)
        launched[name] = Launch(root, gpu.output)
        return launched[name]

    return run


every_mode = pytest.mark.parametrize("mode", MODES)
other_modes = pytest.mark.parametrize("mode", list(MODES)[1:])


@other_modes
def test_in_float32_a_mode_has_one_devices_curve_weights_and_texts(launch, mode):
    run, control = (launch(name).root / "float32" for name in (mode, "one device"))
    assert_follows(run, control, 1e-5)
    assert_same_weights(run, control, 2e-4)
    assert results(run)["eval_accuracy"] == results(control)["eval_accuracy"]
    if MODES[mode].generates:
        assert json_lines(run / "generated_output.json") == json_lines(control / "generated_output.json")


@other_modes
@pytest.mark.parametrize(("name", "tolerance"), [("bf16", 3e-3), ("fp16 packed", 5e-4)])
def test_in_half_precision_a_mode_follows_one_device(launch, mode, name, tolerance):
    assert_follows(launch(mode).root / name, launch("one device").root / name, tolerance)


@pytest.mark.parametrize("mode", WITH_PREFERENCES[1:])
def test_on_preferences_a_mode_follows_one_device(launch, mode):
    run, control = (launch(name).root for name in (mode, "one device"))
    assert_follows(run / "dpo", control / "dpo", 1e-4)
    assert_follows(run / "kto", control / "kto", 2e-2)


@every_mode
def test_a_resumed_run_is_the_unbroken_one(launch, mode):
    root = launch(mode).root
    assert_follows(root / "resumed", root / "bf16", 0)
    assert_same_weights(root / "resumed" / "checkpoint-6", root / "bf16" / "checkpoint-6")


@every_mode
def test_the_result_has_the_best_steps_weights_and_scores(launch, mode):
    run = launch(mode).root / "resumed"
    at_best, at_end, *_ = curve(run, "eval_loss")
    assert_same_weights(run, run / "checkpoint-3")
    assert results(run)["best_step"] == 3
    assert results(run)["eval_loss"] == at_best != at_end


@other_modes
def test_a_mode_exports_as_one_device_does(launch, mode, tmp_path):
    for name in (mode, "one device"):
        assert main(["export", str(launch(name).root / "float32"), "--to", str(tmp_path / name)]) == 0
    found, wanted = (exported_weights(tmp_path / name) for name in (mode, "one device"))
    assert found.keys() == wanted.keys()
    assert max(abs(found[name] - wanted[name]).max() for name in wanted) < 2e-4
    assert (tmp_path / mode / "config.json").read_text() == (tmp_path / "one device" / "config.json").read_text()


@every_mode
def test_a_run_prints_the_gpus_memory_and_no_warning(launch, mode):
    output = launch(mode).output
    figures = re.findall(r"max_mem_reserved: (\d+) MB, max_mem_allocated: (\d+) MB", output)
    assert len(figures) == output.count("global step") > 0
    assert all(int(reserved) >= int(allocated) for reserved, allocated in figures)
    assert min(curve(launch(mode).root / "bf16", "peak_memory_mb")) > 0
    assert not re.findall(r".*(?:notice:|WARNING|Warning).*", output)
