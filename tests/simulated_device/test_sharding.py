"""Stage 2 is on the fast path, for every family and trainer. The other modes refuse what they cannot do."""

import json

import numpy as np
import pytest

from tests import tiny_tasks
from tests.federated import support as federated
from tests.jobs.test_adapters import TASKS
from tests.references import family_cases
from tests.runs import curve, finetune, results
from tests.simulated_device.scenarios import (
    BF16,
    FLOAT32,
    FP16,
    assert_follows,
    assert_same_weights,
    run_all,
    shipped,
    with_batch,
    write_llama,
)

ONE_OF_EACH_FAMILY = {case["model_type"]: name for name, case in family_cases.CASES.items()}
SHORT = {"num_train_epochs": 1, "threads": 1}


@pytest.fixture
def stage2(tiny_data, tmp_path):
    """For two ranks."""
    return with_batch(shipped("llama_8b_stage2", write_llama(tmp_path / "base"), tiny_data, **SHORT), 2)


def assert_all_follow_the_cpu(gpu, runs, root, tolerance):
    gpu.call(2, run_all, runs, root)
    assert gpu.output.count("Running the fast path on gpu") == len(runs)
    assert "notice:" not in gpu.output
    for name, settings in runs.items():
        control = finetune(with_batch(settings, 1), **FLOAT32, sharding="", output_dir=root / f"{name} on the CPU")
        assert curve(root / name, "loss") == pytest.approx(curve(control, "loss"), rel=tolerance), name
        assert results(root / name)["eval_loss"] == pytest.approx(results(control)["eval_loss"], rel=tolerance), name


def test_every_family_follows_the_cpu_in_bf16(gpu, stage2, tmp_path):
    stage2 |= {**BF16, "eval_with_do_generation": True, "save_strategy": "no"}
    runs = {
        family: {**stage2, "model_name_or_path": family_cases.write_model(tmp_path / "models" / family, case)}
        for family, case in ONE_OF_EACH_FAMILY.items()
    }
    assert_all_follow_the_cpu(gpu, runs, tmp_path, 0.01)


@pytest.mark.parametrize(("precision", "tolerance"), [(FP16, 0.015), (BF16, 0.1)], ids=["fp16", "bf16"])
def test_the_other_trainers_follow_the_cpu(gpu, job, bases, precision, tolerance, tmp_path):
    """These tiny models magnify rounding. fp16 has three more bits than bf16."""
    del job["tgt_length"]
    job = with_batch({**job, **precision, "learning_rate": 1e-3, **SHORT, "sharding": "stage2", "do_eval": True}, 2)
    runs = {}
    for task, (model, kind, own) in TASKS.items():
        data = {"dataset_name_or_path": tiny_tasks.write_data(tmp_path / kind, kind)} if kind else {}
        own = {key: value for key, value in own.items() if key != "adapter_options"}  # which has dropout
        runs[task] = {**job, **data, **own, "task": task, "model_name_or_path": bases[model]}
    assert_all_follow_the_cpu(gpu, runs, tmp_path, tolerance)


def test_a_federation_follows_the_cpu(gpu, tmp_path):
    settings = {
        "model_name_or_path": federated.write_model(tmp_path / "bert", dropout=0.0),
        "clients": federated.write_clients(tmp_path / "clients"),
        "method": "fedavg",
        "rounds": 2,
        "local_steps": 2,
        "learning_rate": 1e-2,
    }
    control = federated.federate(settings, output_dir=str(tmp_path / "cpu")).output
    gpu.command(1, "federate", federated.write_config(settings, output_dir=tmp_path / "gpu"))
    expected = federated.server_models(control)
    found = federated.server_models(tmp_path / "gpu")
    assert found.keys() == expected.keys() != set()
    for model, weights in expected.items():
        for name, weight in weights.items():
            np.testing.assert_allclose(found[model][name], weight, atol=1e-3, err_msg=name)


def test_the_stock_configs_and_dora_follow_the_cpu(gpu, stage2, tiny_data, tmp_path):
    model = stage2["model_name_or_path"]
    runs = {name: with_batch(shipped(name, model, tiny_data, **SHORT), 2) for name in ("sft_argument", "lora_argument")}
    runs["dora"] = {**stage2, "lora": True, "use_dora": True, "additional_special_tokens": ["river"]}
    runs["O1"] = {**stage2, "fp16_opt_level": "O1"}
    assert_all_follow_the_cpu(gpu, runs, tmp_path, 0.005)


def test_sharding_beside_data_parallelism_resumes_on_fewer_ranks(gpu, stage2, tmp_path):
    settings = {**stage2, **FLOAT32, "num_train_epochs": 2}
    control = gpu.finetune(1, with_batch(settings, 1), sharding="", output_dir=tmp_path / "control")
    run = gpu.finetune(4, with_batch(settings, 4), sharding_parallel_degree=2, output_dir=tmp_path / "four")
    assert_follows(run, control, 1e-5)
    assert len(list(run.glob("checkpoint-3/optimizer-*"))) == 2
    resumed = gpu.finetune(2, settings, resume_from_checkpoint=run / "checkpoint-3", output_dir=tmp_path / "two")
    assert_same_weights(resumed, control, 2e-4)


@pytest.mark.parametrize(
    ("ranks", "mode"),
    [(2, {}), (2, {"sharding": "stage3"}), (1, {"sharding": "", "tensor_parallel_degree": 2})],
    ids=str,
)
def test_all_ranks_skip_the_steps_that_overflow_fp16(gpu, stage2, ranks, mode, tmp_path):
    settings = {**stage2, **FP16, "scale_loss": 2**21, "num_train_epochs": 3, "save_strategy": "no"}
    control = gpu.finetune(1, with_batch(settings, 1), sharding="", output_dir=tmp_path / "control")
    run = gpu.finetune(2, with_batch(settings, ranks), **mode, output_dir=tmp_path / "run")
    updates = curve(run, "grad_norm", "step")[1::2]
    assert 1 < updates[0] <= 9
    assert results(run)["eval_loss"] == pytest.approx(results(control)["eval_loss"], rel=0.05)


@pytest.mark.parametrize("sharding", ["stage2", "stage3"])
def test_a_run_that_began_in_paddlenlps_checkpoints_goes_on_in_them(gpu, stage2, sharding, tmp_path):
    settings = {**stage2, **BF16, "sharding": sharding, "num_train_epochs": 2, "release_grads": True}
    settings["use_flash_attention"] = False
    began = {**settings, "dataloader_drop_last": True, "unified_checkpoint": sharding == "stage2"}
    control = gpu.finetune(2, began, output_dir=tmp_path / "control")
    run = gpu.finetune(2, began, paddlenlp_checkpoints=True, output_dir=tmp_path / "run")
    assert "WARNING" not in gpu.output
    assert curve(run, "loss") == pytest.approx(curve(control, "loss"), rel=3e-3)
    assert curve(run, "grad_norm") == pytest.approx(curve(control, "grad_norm"), rel=3e-2)

    progress_file = run / "checkpoint-2" / "progress.json"
    progress = json.loads(progress_file.read_text())
    del progress["dataloader_drop_last"]  # as release 0.1.0 wrote it
    progress_file.write_text(json.dumps(progress))
    settings |= {"resume_from_checkpoint": run / "checkpoint-2", "overwrite_output_dir": True}
    resumed = gpu.finetune(2, settings, output_dir=control)
    assert (resumed / "checkpoint-4" / "scheduler.pdparams").exists()
    assert curve(resumed, "loss", "step")[-4:] == curve(run, "loss", "step")[-4:]
    assert_same_weights(resumed, run)  # and not those of the result that was there


@pytest.mark.parametrize(
    ("ranks", "data_ranks", "mode"),
    [
        (2, 2, {"sharding": "stage3 offload"}),
        (4, 2, {"sharding": "stage1", "pipeline_parallel_degree": 2}),
    ],
    ids=str,
)
def test_offloading_and_a_sharded_pipeline_follow_the_cpu_in_silence(gpu, stage2, ranks, data_ranks, mode, tmp_path):
    settings = {**stage2, **FLOAT32, "save_strategy": "no"}
    control = finetune(with_batch(settings, 1), sharding="", output_dir=tmp_path / "control")
    run = gpu.finetune(ranks, with_batch(settings, data_ranks), **mode, output_dir=tmp_path / "run")
    assert curve(run, "loss", "grad_norm") == pytest.approx(curve(control, "loss", "grad_norm"), rel=1e-4)
    assert "warning" not in gpu.output.lower()


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gemma2", {"sharding": "", "tensor_parallel_degree": 2}, "'gemma2' model, for which PaddleNLP has no"),
        ("qwen2_with_yarn", {"sharding": "", "pipeline_parallel_degree": 2}, "'qwen2' model with a feature"),
        ("llama", {"sharding": "stage3", "lora": True}, "LoRA does not run with sharding=stage3"),
    ],
)
def test_what_a_mode_cannot_serve_is_refused_by_name(gpu, stage2, family, changes, words, tmp_path):
    model = family_cases.write_model(tmp_path / family, family)
    gpu.finetune(2, stage2, status=2, **changes, model_name_or_path=model, output_dir=tmp_path / "run")
    assert words in gpu.output


@pytest.mark.parametrize(
    ("family", "ranks", "mode"),
    [
        ("gemma2", 2, {"sharding": "stage3"}),
        ("gpt2", 2, {"sharding": "stage3"}),
        ("qwen2", 1, {"sharding": "", "tensor_parallel_degree": 2}),
        ("qwen2", 1, {"sharding": "", "pipeline_parallel_degree": 2}),
        ("mistral", 1, {"sharding": "", "tensor_parallel_degree": 2}),
    ],
    ids=str,
)
def test_a_mode_serves_other_families_than_llama(gpu, stage2, family, ranks, mode, tmp_path):
    settings = {**stage2, **BF16, "model_name_or_path": family_cases.write_model(tmp_path / family, family)}
    control = finetune(with_batch(settings, 1), **FLOAT32, sharding="", output_dir=tmp_path / "control")
    run = gpu.finetune(2, with_batch(settings, ranks), **mode, output_dir=tmp_path / "run")
    assert_follows(run, control, 0.01)
