from paddle_trainers.models.patches import patch_layer_norms  # noqa: F401  # MIGRATE: use models.patches
