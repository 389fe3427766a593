"""Records the schedules and the Adafactor of `transformers` in optim.json.

From the repository root, in an environment with torch and transformers: python -m tests.references.record_optim
"""

import json

import torch
import transformers
from transformers import optimization

from tests.references import optim_cases as cases

MAKERS = {
    "linear": optimization.get_linear_schedule_with_warmup,
    "cosine": optimization.get_cosine_schedule_with_warmup,
    "cosine_w_restarts": optimization.get_cosine_with_hard_restarts_schedule_with_warmup,
    "polynomial": optimization.get_polynomial_decay_schedule_with_warmup,
    "constant": lambda optimizer, warmup, total: optimization.get_constant_schedule(optimizer),
    "constant_w_warmup": lambda optimizer, warmup, total: optimization.get_constant_schedule_with_warmup(
        optimizer, warmup
    ),
}


def rates(name, warmup, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=cases.RATE)
    schedule = MAKERS[name](optimizer, warmup, cases.TOTAL_STEPS, **options)
    found = []
    for _ in range(cases.TOTAL_STEPS + 1):
        found += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    return found


def adafactor_weights():
    """After 20 steps on a linear schedule with no warm-up; the bias does not decay."""
    weights = {name: torch.tensor(value) for name, value in cases.initial_weights().items()}
    groups = [
        {"params": [weight], "weight_decay": 0 if name == "bias" else cases.WEIGHT_DECAY}
        for name, weight in weights.items()
    ]
    optimizer = optimization.Adafactor(groups, lr=cases.RATE, relative_step=False, scale_parameter=False)
    schedule = MAKERS["linear"](optimizer, 0, cases.TOTAL_STEPS)
    for step in range(cases.TOTAL_STEPS):
        for name, grad in cases.gradients(step).items():
            weights[name].grad = torch.tensor(grad)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return {name: weight.tolist() for name, weight in weights.items()}


if __name__ == "__main__":
    record = {
        "transformers": transformers.__version__,
        "schedules": [rates(*case) for case in cases.SCHEDULES],
        "adafactor": adafactor_weights(),
    }
    cases.RECORD.write_text(json.dumps(record) + "\n")
