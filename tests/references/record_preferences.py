"""Records TRL's preference losses and their gradients in preferences.json.

From the repository root, in an environment with torch and trl: python -m tests.references.record_preferences
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

from tests.references import preference_cases as cases

COMMON = {"beta": cases.BETA, "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def summary(model, loss):
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    return {"loss": loss.item(), "grad_norm": norm.item(), "final_norm_gradient": model.model.norm.weight.grad.tolist()}


def with_our_other_answers(tokenized):
    """TRL shuffles the rows, and then gives each its neighbour's answer. Of three rows, we give each the next one's."""
    by_prompt = {row["prompt"]: row for row in tokenized}
    rows = [by_prompt[row["prompt"]] for row in cases.UNPAIRED]
    return [
        {**row, "KL_completion_ids": other["completion_ids"]}
        for row, other in zip(rows, rows[1:] + rows[:1], strict=True)
    ]


def first_step(trainer_class, args, rows, policy, reference):
    """Of a trainer that is given all the rows as one batch."""
    tokenizer = AutoTokenizer.from_pretrained(policy, pad_token="</s>")
    model = load(policy)
    trainer = trainer_class(
        model, load(reference), args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    model.train()
    tokenized = list(trainer.train_dataset)
    if trainer_class is trl.KTOTrainer:
        tokenized = with_our_other_answers(tokenized)
    loss = trainer.compute_loss(model, trainer.data_collator(tokenized))
    logged = {name: values[0] for name, values in trainer._metrics["train"].items()}
    logs = {name: value for name, value in logged.items() if name.startswith(("rewards", "logps", "kl"))}
    return {**summary(model, loss), "logs": logs}


def mean_log_probs(model, tokenizer, side):
    means = []
    for row in cases.PAIRS:
        prompt = tokenizer.encode(row["prompt"])
        ids = torch.tensor([prompt + tokenizer.encode(row[side]) + [tokenizer.eos_token_id]])
        labels = ids.clone()
        labels[0, : len(prompt)] = -100
        means.append(-model(ids, labels=labels).loss)
    return torch.stack(means)


def without_reference(folder, name):
    """SimPO and the odds ratio, from the loss functions of TRL's two trainers for them."""
    model = load(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chosen, rejected = (mean_log_probs(model, tokenizer, side) for side in ("chosen", "rejected"))
    trainer = SimpleNamespace(accelerator=SimpleNamespace(device="cpu"), alpha=0.0, beta=1.0)
    if name == "or":
        return summary(model, -ORPOTrainer.odds_ratio_loss(trainer, chosen, rejected)[0].mean())
    own = {"loss_type": name, "beta": cases.BETA, "simpo_gamma": cases.SIMPO_GAMMA, "label_smoothing": cases.SMOOTHING}
    vars(trainer).update(own)
    return summary(model, CPOTrainer.cpo_loss(trainer, chosen, rejected)[0].mean())


def record(root):
    models = cases.write_models(root)
    first, second = models["first"], models["second"]
    found = {"trl": trl.__version__}
    for name in cases.TRL_LOSSES:
        found[name] = first_step(
            trl.DPOTrainer, trl.DPOConfig(root, loss_type=[name], **COMMON), cases.PAIRS, second, first
        )
    mixed = trl.DPOConfig(root, loss_type=["sigmoid", "sft"], loss_weights=[0.5, 2.0], **COMMON)
    found["sigmoid with sft"] = first_step(trl.DPOTrainer, mixed, cases.PAIRS, second, first)
    for name in ("simpo", "or"):
        found[name] = without_reference(second, name)
    for name, folders in {"kto": (second, first), "kto reversed": (first, second)}.items():
        args = trl.KTOConfig(root, per_device_train_batch_size=3, **cases.KTO_WEIGHTS, **COMMON)
        found[name] = first_step(trl.KTOTrainer, args, cases.UNPAIRED, *folders)
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cases.RECORD.write_text(json.dumps(record(Path(scratch))) + "\n")
