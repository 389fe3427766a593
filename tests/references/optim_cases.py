"""The inputs that record_optim.py gives to `transformers`, and that the tests give to us."""

from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("optim.json")

RATE = 0.01
TOTAL_STEPS = 20
# Our name, the warm-up steps, and the schedule's own options.
SCHEDULES = [
    ("linear", 0, {}),
    ("linear", 3, {}),
    ("linear", 2.5, {}),
    ("cosine", 3, {}),
    ("cosine", 0, {"num_cycles": 1.25}),
    ("cosine_w_restarts", 3, {}),
    ("cosine_w_restarts", 2, {"num_cycles": 3}),
    ("polynomial", 3, {}),
    ("polynomial", 1, {"lr_end": 1e-3, "power": 2.5}),
    ("constant", 0, {}),
    ("constant_w_warmup", 4, {}),
]

WEIGHT_DECAY = 0.3
SHAPES = {"linear": (4, 6), "embedding": (7, 3), "bias": (6,), "convolution": (2, 3, 4), "scalar": ()}


def initial_weights():
    rng = np.random.default_rng(0)
    return {name: np.asarray(rng.normal(size=shape), "float32") for name, shape in SHAPES.items()}


def gradients(step):
    """Sizes swing by orders of magnitude, so that some updates are clipped and some are not."""
    rng = np.random.default_rng(step + 1)
    grads = {
        name: np.asarray(rng.normal(size=shape) * 10 ** rng.uniform(-3, 2), "float32") for name, shape in SHAPES.items()
    }
    grads["embedding"][step % 3 :: 3] = 0  # Tokens absent from this batch,
    grads["embedding"][-1] = 0  # and one that never appears.
    if step == 0:
        grads["linear"][:] = 0  # As for LoRA's first matrix.
    if step % 7 == 3:
        del grads["bias"]
    return grads
