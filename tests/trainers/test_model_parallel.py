"""The modes that need GPUs, as far as a CPU can follow them. tests/simulated_device runs them."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_trainers.cli.main import main
from tests import tiny
from tests.runs import ROOT, finetune, launch, weights

MODES = {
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


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sharding": "stage3", "tensor_parallel_degree": 2}, "stage3 does not run with tensor parallelism"),
        ({"sharding": "stage3", "sequence_parallel": True}, "not supported without tensor parallelism"),
        ({"pipeline_parallel_degree": 2, "sequence_parallel": True}, "not supported without tensor parallelism"),
        ({"sharding": "stage2 offload"}, "Only stage 3 can offload"),
        ({"sharding": "stage3", "refined_recompute": "flash_attn:-1"}, "without tensor or pipeline parallelism"),
        ({"tensor_parallel_degree": 2, "refined_recompute": "flash_attn:-1"}, "is not supported on Paddle"),
        ({"sharding": "stage2", "sharding_parallel_degree": 3}, "is 3, which does not divide the 4 rank"),
    ],
)
def test_what_the_fleet_would_ignore_or_fail_on_is_refused(job, changes, words, monkeypatch, capsys):
    monkeypatch.setattr("paddle.distributed.get_world_size", lambda *_: 4)
    monkeypatch.setattr("paddle_trainers.trainers.inherited.on_cpu", lambda: False)
    finetune(job, status=2, **changes)
    assert words in capsys.readouterr().err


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
