import numpy as np


# MIGRATE: use family.paddle_name(name)
def from_torch(name: str, array: np.ndarray, prefix: str, tied: bool) -> tuple[str, np.ndarray]:
    return f"{prefix}.{name.removeprefix('model.')}" if name.startswith("model.") else name, array
