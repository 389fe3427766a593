"""Two tiny models and a few rows, on which TRL's preference losses are recorded. Imports no Paddle."""

from pathlib import Path

from safetensors.numpy import save_file

from tests import tiny

RECORD = Path(__file__).with_name("preferences.json")
BETA = 0.3
SIMPO_GAMMA = 0.7
SMOOTHING = 0.2
KTO_WEIGHTS = {"desirable_weight": 1.5, "undesirable_weight": 0.75}
TRL_LOSSES = ("sigmoid", "hinge", "ipo", "sppo_hard", "nca_pair")
PAIRS = [
    {"prompt": "a pub:", "chosen": "by the river", "rejected": "by the road, far off"},
    {"prompt": "what is red?", "chosen": "a rose", "rejected": "no"},
    {"prompt": "x", "chosen": "the same, and more", "rejected": "the same"},
    {"prompt": "tall or old", "chosen": "t", "rejected": "old"},
]
UNPAIRED = [
    {"prompt": "a pub:", "completion": "by the river", "label": True},
    {"prompt": "what is red?", "completion": "no", "label": False},
    {"prompt": "x", "completion": "a rose", "label": True},
]


def write_models(root):
    """`first` and `second`, which lies near it."""
    first = tiny.write_model(root / "first")
    second = tiny.write_model(root / "second")
    weights = tiny.random_weights(tiny.CONFIG, 0)
    other = tiny.random_weights(tiny.CONFIG, 1)
    moved = {name: 0.9 * weights[name] + 0.1 * other[name] for name in weights}
    save_file(moved, str(second / "model.safetensors"), metadata={"format": "pt"})
    return {"first": first, "second": second}
