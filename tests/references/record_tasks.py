"""Records what transformers computes with task models in tasks.json, and checks that it reads our exports the same.

python -m tests.references.record_tasks PEER_PYTHON
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.references import task_cases as cases


def _outputs(name, folder):
    """The outputs, and the norm of the gradient of each matrix."""
    import torch
    import transformers

    cls = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (name, report)
    batch = {key: torch.tensor(value) for key, value in cases.batch(name).items()}
    real = batch["attention_mask"].bool()
    choices = name.endswith("choice")
    result = model(**{key: value[None] if choices else value for key, value in batch.items()})
    if choices or name.endswith("tags"):
        outputs = result.logits.T if choices else result.logits[real]
    elif name.endswith("span"):
        outputs = torch.stack([result.start_logits, result.end_logits], -1)[real]
    elif "logits" in result:
        outputs = result.logits
    else:
        pool = {"mean": lambda x: x.mean(0), "max": lambda x: x.amax(0), "last": lambda x: x[-1]}[name.split("_")[1]]
        pooled = torch.stack([pool(row[kept]) for row, kept in zip(result.last_hidden_state, real, strict=True)])
        outputs = torch.nn.functional.normalize(pooled)
    outputs.backward(torch.tensor(cases.probe(outputs.shape)))
    norms = sorted(p.grad.norm().item() for p in model.parameters() if p.grad is not None and p.ndim == 2)
    return {
        "outputs": outputs.detach().double().numpy().round(6).tolist(),
        "gradient_norms": np.round(norms, 6).tolist(),
    }


def _scores(name, tokenizer_name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    queries = [cases.QUERY] * len(cases.DOCUMENTS)
    batch = tokenizer(queries, cases.DOCUMENTS, padding=True, truncation=True, max_length=512, return_tensors="pt")
    return model(**batch).logits.ravel().tolist()


def in_peer(root):
    import transformers

    recorded = {"transformers": transformers.__version__}
    for name in cases.MODELS:
        recorded[name] = _outputs(name, root / name)
        exported = _outputs(name, root / f"{name}-export")
        np.testing.assert_allclose(exported["outputs"], recorded[name]["outputs"], atol=2e-6, err_msg=name)
    recorded["cross_encoder"] = _scores(cases.CROSS_ENCODER, cases.CROSS_ENCODER)
    np.testing.assert_allclose(
        _scores(root / "real-export", root / "real-export"), recorded["cross_encoder"], atol=1e-4
    )
    Path(__file__).with_name("tasks.json").write_text(json.dumps(recorded) + "\n")


def main(peer):
    from paddle_trainers.cli.main import main as command
    from tests import runs, tiny

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for name, write in cases.MODELS.items():
            assert command(["export", str(write(root / name)), "--to", str(root / f"{name}-export")]) == 0
        data = tiny.write_data(root / "data", [{"query": "a", "positives": ["b"]}], [], [])
        job = {"task": "reranker", "model_name_or_path": cases.CROSS_ENCODER, "dataset_name_or_path": data}
        run = runs.finetune(job, output_dir=root / "real", do_train=True, learning_rate=0, report_to="none")
        assert command(["export", str(run), "--to", str(root / "real-export")]) == 0
        subprocess.run([peer, "-m", "tests.references.record_tasks", "--in-peer", root], check=True)


if __name__ == "__main__":
    if sys.argv[1] == "--in-peer":
        in_peer(Path(sys.argv[2]))
    else:
        main(sys.argv[1])
