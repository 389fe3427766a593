"""Records what transformers makes of the tiny models, and what t5-small writes.

With torch and transformers installed, from the repository's root: python -m tests.references.record_seq2seq
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from tests import tiny, tiny_seq2seq

HERE = Path(__file__).parent
PREFIX = "translate English to German: "


def texts(model):
    """For each search, each prompt's new tokens. One prompt at a time, so that no padding is involved."""

    def write(prompt, search):
        options = {"max_new_tokens": tiny_seq2seq.NEW_TOKENS, "eos_token_id": tiny_seq2seq.STOP_IDS, **search}
        ids = torch.tensor([prompt])
        written = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)[0].tolist()
        return written[1 if model.config.is_encoder_decoder else len(prompt) :]

    prompts = [[token % model.config.vocab_size for token in prompt] for prompt in tiny_seq2seq.PROMPTS]
    return [[write(prompt, search) for prompt in prompts] for search in tiny_seq2seq.SEARCHES]


def loss_and_gradients(model):
    """Summed over the rows, with label smoothing of 0.1; each gradient as its norm."""
    total = 0
    for row in tiny_seq2seq.token_rows():
        ids, labels = (torch.tensor([row[key]]) for key in ("input_ids", "labels"))
        logits = model(input_ids=ids, labels=labels).logits[0]
        total = total + torch.nn.functional.cross_entropy(logits, labels[0], reduction="sum", label_smoothing=0.1)
    total.backward()
    return {"loss": total.item(), "gradients": {name: p.grad.norm().item() for name, p in model.named_parameters()}}


def translations(name, count):
    rows = (HERE.parent.parent / "llm/data/e2e/dev.json").read_text().splitlines()[:count]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    batch = tokenizer([PREFIX + json.loads(row)["tgt"] for row in rows], padding=True, return_tensors="pt")
    written = model.generate(**batch, num_beams=4, max_new_tokens=48)
    return tokenizer.batch_decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False)


if __name__ == "__main__":
    recorded = {"transformers": transformers.__version__}
    with tempfile.TemporaryDirectory() as scratch:
        for kind in tiny_seq2seq.CONFIGS:
            model = AutoModelForSeq2SeqLM.from_pretrained(tiny_seq2seq.write_model(Path(scratch, kind), kind))
            recorded[kind] = {"texts": texts(model), **loss_and_gradients(model)}
        recorded["llama"] = {
            "texts": texts(AutoModelForCausalLM.from_pretrained(tiny.write_model(Path(scratch, "llama"))))
        }
    recorded |= {name: translations(name, 4) for name in ("google-t5/t5-small", "google/flan-t5-small")}
    (HERE / "seq2seq.json").write_text(json.dumps(recorded) + "\n")
