"""The shipped configs of the row tasks and of adapters, on their own data with a tiny model."""

import runpy
import sys

import pytest

from paddle_trainers.cli.main import main
from tests import runs, tiny_tasks

SCORES = {"classification": "macro_f1", "reranker": "mrr", "embedding": "spearman", "span_qa": "f1"}


@pytest.fixture
def small(tmp_path, monkeypatch):
    """Flags that make a run small. It writes under tmp_path."""
    (tmp_path / "llm").symlink_to(runs.ROOT / "llm")
    monkeypatch.chdir(tmp_path)
    model = tiny_tasks.write_encoder(tmp_path / "model", max_position_embeddings=512)
    return runs.flags({"model_name_or_path": model, "max_steps": 1, "max_eval_samples": 4, "threads": 1})


@pytest.mark.parametrize("name", SCORES)
def test_a_tasks_config_runs(name, small, tmp_path):
    assert main(["finetune", f"llm/config/{name}.json", *small]) == 0
    assert f"eval_{SCORES[name]}" in runs.scores(tmp_path / "output" / name)


def test_the_fusion_example_reports_three_scores(small, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fuse_adapters.py", *small])
    runpy.run_path("llm/fuse_adapters.py", run_name="__main__")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [line[0] for line in lines] == ["intents", "similarity", "fusion"]
    assert float(lines[1][-1]) == round(runs.scores(tmp_path / "output/adapter_similarity")["eval_spearman"], 4)
    assert len(list((tmp_path / "output/adapter_fusion").glob("*.safetensors"))) == 4
