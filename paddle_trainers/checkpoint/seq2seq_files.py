from paddle_trainers.checkpoint.export import write_transformers  # noqa: F401  # MIGRATE: use checkpoint.export
from paddle_trainers.models.families import family_of


def torch_name(path: str) -> str:  # MIGRATE: use family_of_model(model).torch_name(path)
    return family_of({"model_type": "t5" if path.startswith(("t5.", "lm_head.")) else "bart"}).torch_name(path)
