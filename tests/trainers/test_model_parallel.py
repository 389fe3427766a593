"""The modes that need GPUs, as far as a CPU can follow them."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_trainers.checkpoint import checkpointer
from paddle_trainers.checkpoint.manifest import checkpoint_steps
from paddle_trainers.cli.main import main
from paddle_trainers.tasks import base as task_base
from paddle_trainers.trainers import base, feeding, inherited, startup
from tests import tiny
from tests.faults import crash_at, stop_at
from tests.runs import ROOT, curve, finetune, launch, results, weight_gap, weights

MODES = {
    "stage2": "sharding=stage2",
    "stage3": "sharding=stage3",
    "tensor": "tensor_parallel_degree=8",
    "pipeline": "pipeline_parallel_degree=8",
}


@pytest.mark.parametrize("name", MODES)
def test_the_shipped_configs_are_refused_on_a_cpu_before_any_download(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("paddle.distributed.get_world_size", lambda *_: 8)
    assert main(["finetune", str(ROOT / "llm" / "config" / f"llama_8b_{name}.json"), "--device", "cpu"]) == 2
    assert f"error: {MODES[name]} needs GPUs" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_each_rank_gets_its_part_of_hugging_face_weights(job, tmp_path):
    base = tiny.write_model(tmp_path / "base", tie_word_embeddings=False)
    for key in ("tensor_parallel_degree", "pipeline_parallel_degree"):
        launch(2, job, ROOT / "tests" / "parallel" / "split_worker.py", model_name_or_path=base, **{key: 2})
    slices, stages = (
        [load_file(job["output_dir"] / f"{mode}-{rank}.safetensors") for rank in (0, 1)]
        for mode in ("tensor", "pipeline")
    )
    assert not stages[0].keys() & stages[1].keys() and "lm_head.weight" in stages[1]
    for theirs, array in weights(base).items():
        name, whole = theirs.replace("model.", "llama."), array if "embed" in theirs else array.T
        np.testing.assert_array_equal((stages[0] | stages[1])[name], whole)
        by_rows = any(layer in name for layer in ("embed_tokens", "o_proj", "down_proj"))
        halves = [whole] * 2 if "norm" in name else np.split(whole, 2, axis=0 if by_rows else 1)
        np.testing.assert_array_equal([part[name] for part in slices], halves)


def hand_over(monkeypatch):
    """Makes one process take the way of a run whose model is split."""
    for module in (base, feeding, startup, checkpointer, task_base):
        monkeypatch.setattr(module, "model_parallel_mode", lambda args: "sharding=stage2")


@pytest.mark.parametrize("unified", [True, False])
def test_a_handed_over_run_has_paddlenlps_checkpoints_and_our_logs(job, tmp_path, monkeypatch, capsys, unified):
    """One micro-batch a step, so that PaddleNLP's mean is ours."""
    job |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1, "dataloader_drop_last": True}
    job |= {"save_steps": 2, "do_eval": True, "eval_with_do_generation": True, "unified_checkpoint": unified}
    ours = finetune(job, output_dir=tmp_path / "ours")
    hand_over(monkeypatch)

    def anew():  # PaddleNLP keys the optimizer's state by counters that start again in each process
        return inherited.paddle.utils.unique_name.guard()

    with anew():
        crash_at(6, job)
    run = job["output_dir"]
    (run / "checkpoint-5").mkdir()
    for _ in range(2):  # the second time there is no step left
        with anew():
            finetune(job)
        assert curve(run, "loss", "step", "learning_rate") == pytest.approx(
            curve(ours, "loss", "step", "learning_rate"), rel=1e-4
        )
    printed = capsys.readouterr()
    assert "checkpoint-5 has no progress.json" in printed.err and "global step 6 / 6, loss: " in printed.out
    assert (run / "checkpoint-6" / "scheduler.pdparams").exists() and not list(run.rglob("manifest.json"))
    for key in ("train_loss", "eval_loss", "eval_rouge1"):
        assert results(run)[key] == pytest.approx(results(ours)[key], rel=1e-4)
    for source in (run, ours):
        assert main(["export", str(source), "--to", f"{source}-export"]) == 0
    assert weight_gap(Path(f"{run}-export"), Path(f"{ours}-export")) < 1e-3


def test_neither_kind_of_run_resumes_the_others_checkpoint(job, tmp_path, monkeypatch, capsys):
    stop_at(2, job)
    with monkeypatch.context() as patch:
        hand_over(patch)
        finetune(job, status=2)
        assert "from a run that did not split the model" in capsys.readouterr().err
        stop_at(1, job, output_dir=tmp_path / "split")
    assert checkpoint_steps(finetune(job, status=2, output_dir=tmp_path / "split")) == [1]
    assert "PaddleNLP's own pickled state" in capsys.readouterr().err
