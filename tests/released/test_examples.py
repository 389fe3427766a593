"""The Python examples and the configs that release 0.1.0 shipped, word for word."""

import json
import math
from pathlib import Path

import pytest

from paddle_trainers.cli.main import main
from tests import runs
from tests.released.support import CPU_CONFIGS, RELEASE, run_config


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_example(page, **names):
    code = (RELEASE / "examples" / f"{page}.txt").read_text()
    exec(code.replace("s3://my-bucket", "my-bucket"), names)
    return names


@pytest.mark.hub
@pytest.mark.parametrize("page", ["seq2seq", "tasks", "federated", "training"])
def test_an_example_trains(page):
    trainer = run_example(page)["trainer"]
    assert trainer.state.global_step == trainer.args.max_steps
    assert 0 < runs.curve(Path(trainer.args.output_dir), "loss")[-1] < math.inf


@pytest.mark.hub
def test_the_adapter_example_serves_what_it_trained():
    names = run_example("adapters")
    ids = [names["rows"][1]["input_ids"]]
    names["model"].eval()
    assert names["served"].labels == ["bad", "good"]
    assert names["served"](ids).numpy() == pytest.approx(names["model"](ids).numpy(), abs=1e-5)


def test_the_metrics_example():
    assert run_example("metrics")["scores"].result()["rouge1"] == pytest.approx(4 / 5)


def test_the_upload_example(tiny_llama):
    from paddle_trainers import FinetuneArguments, LlamaTrainer, load_model
    from tests import tiny

    args = FinetuneArguments(output_dir="run", max_steps=1, threads=1)
    trainer = LlamaTrainer(model=load_model(tiny_llama), args=args, train_dataset=tiny.token_rows([3]))
    run_example("upload", args=args, trainer=trainer)
    assert runs.weight_gap(Path("run"), Path("my-bucket/runs/first")) == 0


def test_the_configs_mean_what_they_meant():
    """The identity is what a checkpoint of that release is compared with, when it is resumed."""
    recorded = json.loads((RELEASE / "runs.json").read_text())
    for name in CPU_CONFIGS:
        old, new = recorded[name], run_config(name)
        # That release turned bf16 off on a CPU.
        bf16 = json.loads((RELEASE / "configs" / f"{name}.json").read_text()).get("bf16", False)
        old["settings"]["bf16"] = bf16
        for part in ("settings", "identity"):
            assert {key: new[part][key] for key in old[part]} == old[part], name
        for part in ("files", "results"):
            assert set(old[part]) <= set(new[part]), name
        assert new["losses"] == pytest.approx(old["losses"], rel=2e-3 if bf16 else 1e-4), name


@pytest.mark.parametrize("mode", ["stage3", "tensor", "pipeline"])
def test_a_gpu_config_lacks_only_its_gpus(mode, monkeypatch, capsys):
    monkeypatch.setattr("paddle.distributed.get_world_size", lambda *_: 8)
    assert main(["finetune", str(RELEASE / "configs" / f"llama_8b_{mode}.json"), "--device", "cpu"]) == 2
    assert "needs GPUs" in capsys.readouterr().err


@pytest.mark.hub
def test_the_federated_config_runs():
    Path("llm").symlink_to(runs.ROOT / "llm")
    small = dict.fromkeys(("rounds", "local_steps", "assign_rounds", "assign_steps", "threads"), 1)
    small |= {"max_eval_samples": 2, "num_contrast": 2, "output_dir": "run"}
    assert main(["federate", str(RELEASE / "configs" / "federated.json"), *runs.flags(small)]) == 0
    assert runs.results(Path("run"))["method"] == "atc"
