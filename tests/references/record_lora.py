"""Records lora.json: what peft computes for each variant of LoRA, and for our exports of it.

    python -m tests.references.record_lora PEER_PYTHON

The peer is a Python with torch, transformers and peft. It makes the adapters of FROM_PEFT. We export those again, and
train and export the runs of TO_PEFT. It then reads every export, and all its logits must be ours.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.references import family_cases
from tests.references import lora_cases as cases
from tests.references.record_families import behaviour, load

LOGIT_TOLERANCE = 1e-4


def base_model(folder, vocab_size):
    """Rows that are added come from the same seed as the rest of their table."""
    import torch

    model = load(folder)
    if vocab_size > model.config.vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for name, weight in model.named_parameters():
            weight.data.copy_(torch.tensor(family_cases.random_weight(name, weight.shape)))
    return model


def describe_saved(folder, base):
    from safetensors.numpy import load_file

    arrays = load_file(folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    sources = {
        name: source
        for name, array in arrays.items()
        for source, weight in base.named_parameters()
        if np.array_equal(array, weight.detach().numpy())
    }
    copies = {name: next(other for other in arrays if np.array_equal(arrays[other], arrays[name])) for name in arrays}
    return {
        "config": {**config, "base_model_name_or_path": None},
        "shapes": {name: array.shape for name, array in arrays.items()},
        "sources": {name: first for name, first in copies.items() if first != name} | sources,
    }


def peer_logits(model, vocab_size):
    import torch

    return model.eval()(torch.tensor([cases.rows(vocab_size)[-1]["input_ids"]])).logits[0].detach().numpy()


def make_adapters(root):
    import peft
    import torch

    record = {}
    for case, (family_case, options) in cases.FROM_PEFT.items():
        folder = root / "from_peft" / case
        base = family_cases.write_model(folder / "base", family_case)
        options = {"r": 2, "lora_alpha": 3, "target_modules": ["o_proj"], "task_type": "CAUSAL_LM", **options}
        size = cases.GROWN_SIZE if options.pop("grown", False) else 258
        model = peft.get_peft_model(base_model(base, size), peft.LoraConfig(**options))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.copy_(torch.randn_like(weight))
        model.save_pretrained(folder / "made")
        entry = describe_saved(folder / "made", base_model(base, size))

        adapter = cases.write_adapter(folder / "run", base, entry)
        model = peft.PeftModel.from_pretrained(base_model(base, size), adapter, is_trainable=True)
        loss = behaviour(model, cases.rows(size), [])["loss"]
        norms = sorted(weight.grad.norm().item() for weight in model.parameters() if weight.grad is not None)
        np.save(folder / "peft.npy", peer_logits(model, size))
        record[case] = {**entry, "vocab_size": size, "loss": loss, "gradient_norms": norms}
    return {"peft": peft.__version__, "from_peft": record, "to_peft": {case: {} for case in cases.TO_PEFT}}


def read_exports(root):
    import peft

    record = json.loads((root / "record.json").read_text())
    for direction in ("from_peft", "to_peft"):
        for case, entry in record[direction].items():
            folder = root / direction / case
            merged = load(folder / "merged")
            size = merged.config.vocab_size
            base = load(folder / "base")
            base.resize_token_embeddings(size)
            adapted = peft.PeftModel.from_pretrained(base, folder / "adapter")
            for name, model in {"merged": merged, "adapter": adapted}.items():
                np.save(folder / f"{name}.npy", peer_logits(model, size))
                entry[f"{name}_loss"] = behaviour(model, cases.rows(size), [])["loss"]
    return record


def in_peer(peer, step, root):
    subprocess.run([peer, "-m", __spec__.name, step, str(root)], check=True)
    return json.loads((root / "record.json").read_text())


def largest_gaps(root):
    """Between our logits and the peer's, by case and by what the peer read."""
    from paddle_trainers import load_model
    from paddle_trainers.framework import paddle
    from paddle_trainers.runners.stock import logits_of

    gaps = {}
    for run in sorted(root.glob("*/*/run")):
        model = load_model(run)
        ids = cases.rows(model.config.vocab_size)[-1]["input_ids"]
        ours = logits_of(model(paddle.to_tensor([ids]))).numpy()[0]
        for path in run.parent.glob("*.npy"):
            gaps[str(path.relative_to(root))] = float(abs(np.load(path) - ours).max())
    return gaps


def record(root, peer):
    found = in_peer(peer, "make_adapters", root)
    for case in cases.TO_PEFT:
        cases.train(case, root / "to_peft" / case)
    for direction in ("from_peft", "to_peft"):
        for case, entry in found[direction].items():
            entry["export"] = cases.export(root / direction / case / "run", root / direction / case)
    (root / "record.json").write_text(json.dumps(found))
    in_peer(peer, "read_exports", root)

    gaps = largest_gaps(root)
    print(f"peft {found['peft']}: the largest gap between logits is {max(gaps.values()):.1e}")
    too_large = {name: gap for name, gap in gaps.items() if not gap < LOGIT_TOLERANCE}
    assert not too_large, too_large
    shortened = json.loads((root / "record.json").read_text(), parse_float=lambda text: float(f"{float(text):.8g}"))
    cases.RECORD.write_text(json.dumps(shortened) + "\n")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        step = {"make_adapters": make_adapters, "read_exports": read_exports}[sys.argv[1]]
        Path(sys.argv[2], "record.json").write_text(json.dumps(step(Path(sys.argv[2]))))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            record(Path(scratch), sys.argv[1])
