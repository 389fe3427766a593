"""The transformers side of lora_quality.py, which runs it with the peer's Python on its folder."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_SIZE = 16


@torch.no_grad()
def main(folder: Path) -> None:
    task = json.loads((folder / "task.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(folder / "merged", padding_side="left")
    models = {
        "merged": AutoModelForCausalLM.from_pretrained(folder / "merged"),
        "adapter": AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", dtype=torch.float32),
    }
    for name, model in models.items():
        logits = model(**tokenizer(task["text"], return_tensors="pt")).logits[0]
        np.save(folder / f"{name}.npy", logits.numpy())
    texts = []
    for start in range(0, len(task["prompts"]), BATCH_SIZE):
        inputs = tokenizer(task["prompts"][start : start + BATCH_SIZE], return_tensors="pt", padding=True)
        output_ids = models["merged"].generate(**inputs, max_new_tokens=task["new_tokens"])
        texts += tokenizer.batch_decode(output_ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    (folder / "peer_texts.json").write_text(json.dumps(texts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
