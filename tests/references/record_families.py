"""Records families.json: what transformers computes for a tiny model of each family, and for our exports of it.

    python -m tests.references.record_families PEER_PYTHON

The peer is a Python with torch, transformers and peft. It makes the models, we train and export them, and it reads
the exports. It also runs the real GPT-2.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.references import family_cases as cases
from tests.references.model_cases import REAL_GPT2, REAL_GPT2_TEXTS


def behaviour(model, rows=cases.ROWS, prompts=cases.PROMPTS):
    """The loss, which leaves its gradient, and the greedy texts. Each row runs alone."""
    import torch

    model.eval()
    count = sum(label != -100 for row in rows for label in row["labels"])
    loss = 0
    for row in rows:
        logits = model(torch.tensor([row["input_ids"]])).logits[0]
        loss = loss + torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"]), reduction="sum") / count
    if loss.requires_grad:
        loss.backward()
    texts = []
    for prompt in prompts:
        text = list(prompt)
        for _ in range(cases.NEW_TOKENS):
            text.append(int(model(torch.tensor([text])).logits[0, -1].argmax()))
        texts.append(text[len(prompt) :])
    return {"loss": loss.item(), "texts": texts}


def load(folder, auto_class="AutoModelForCausalLM"):
    import torch
    import transformers

    options = {"output_loading_info": True, "attn_implementation": "eager", "dtype": torch.float32}
    model, report = getattr(transformers, auto_class).from_pretrained(folder, **options)
    assert not any(report.values()), (folder, report)
    return model


def gradients(model):
    return {name: cases.gradient_summary(name, weight.grad.numpy()) for name, weight in model.named_parameters()}


def make_models(root):
    import transformers
    from safetensors.numpy import load_file

    record = {}
    for case, arguments in cases.CASES.items():
        made = root / case / "made"
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(arguments)))
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(made)
        config = json.loads((made / "config.json").read_text())
        shapes = {name: array.shape for name, array in load_file(made / "model.safetensors").items()}
        model = load(cases.write_folder(root / case / "base", config, shapes))
        record[case] = {"config": config, "shapes": shapes, **behaviour(model), "gradients": gradients(model)}
    return record


def read_exports(root):
    import peft
    import torch
    import transformers

    record = json.loads((root / "record.json").read_text())
    for case, entry in record.items():
        folder = root / case
        adapted = peft.PeftModel.from_pretrained(load(folder / "base"), folder / "adapter")
        entry["exported_config"] = json.loads((folder / "full" / "config.json").read_text())
        entry["full"] = behaviour(load(folder / "full"))
        entry["merged"] = behaviour(load(folder / "merged"))
        entry["adapter"] = behaviour(adapted)
        entry["heads"] = {}
        for kind in cases.HEADS:
            (architecture,) = json.loads((folder / kind / "config.json").read_text())["architectures"]
            outputs = load(folder / kind, architecture).eval()(torch.tensor(cases.PROMPTS[:1]))
            outputs = outputs.start_logits if "start_logits" in outputs else outputs[0]
            entry["heads"][kind] = {"architecture": architecture, "outputs": outputs.flatten()[:3].tolist()}

    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_GPT2)
    texts = [tokenizer.encode(text) for text in REAL_GPT2_TEXTS]
    rows = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in texts]
    model = load(REAL_GPT2)
    real = {"ids": texts, **behaviour(model, rows, texts), "gradients": gradients(model)}
    real["full"] = behaviour(load(root / "real" / "full"), rows, texts)
    return {**record, REAL_GPT2: real, "transformers": transformers.__version__}


def in_peer(peer, step, root):
    subprocess.run([peer, "-m", __spec__.name, step, str(root)], check=True)


def record(root, peer):
    from tests.references.model_cases import train_and_export_real_gpt2

    in_peer(peer, "make_models", root)
    for case in cases.CASES:
        cases.train_and_export(root / case / "base", root / case)
        for kind in cases.HEADS:
            cases.export_with_head(root / case / "base", kind, root / case / kind)
    train_and_export_real_gpt2(root / "real")
    in_peer(peer, "read_exports", root)
    shortened = json.loads((root / "record.json").read_text(), parse_float=lambda text: float(f"{float(text):.8g}"))
    lines = [f"{json.dumps(case)}: {json.dumps(entry)}" for case, entry in shortened.items()]
    cases.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        step = {"make_models": make_models, "read_exports": read_exports}[sys.argv[1]]
        Path(sys.argv[2], "record.json").write_text(json.dumps(step(Path(sys.argv[2]))))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            record(Path(scratch), sys.argv[1])
