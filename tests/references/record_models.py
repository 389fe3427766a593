"""Records models.json from transformers. In an environment with torch: python -m tests.references.record_models"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests import tiny
from tests.references.model_cases import REAL_MODEL, REAL_NEW_TOKENS, REAL_ROWS, TINY, TINY_IDS

HERE = Path(__file__).parent


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def tiny_logits(changes):
    with tempfile.TemporaryDirectory() as folder:
        logits = load(tiny.write_model(folder, **changes))(torch.tensor([TINY_IDS])).logits
    return [round(value, 6) for value in logits[0, -1, :12].tolist()]


def real_results():
    model = load(REAL_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    lines = (HERE.parent.parent / "llm/data/e2e/dev.json").read_text("utf-8").splitlines()[:REAL_ROWS]
    total = 0.0
    count = 0
    texts = []
    for row in map(json.loads, lines):
        prompt = tokenizer.encode(row["src"] + "\n")
        target = [*tokenizer.encode(row["tgt"]), tokenizer.eos_token_id]
        loss = model(torch.tensor([prompt + target]), labels=torch.tensor([[-100] * len(prompt) + target])).loss
        total += loss.item() * len(target)
        count += len(target)
        new = model.generate(torch.tensor([prompt]), max_new_tokens=REAL_NEW_TOKENS, do_sample=False)[0, len(prompt) :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
    return {"loss": total / count, "texts": texts}


if __name__ == "__main__":
    with torch.no_grad():
        record = {"transformers": transformers.__version__, "real": real_results()}
        record["tiny"] = {name: tiny_logits(changes) for name, changes in TINY.items()}
    (HERE / "models.json").write_text(json.dumps(record, indent=1) + "\n")
