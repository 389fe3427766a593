from paddle_trainers.checkpoint.export import write_transformers  # noqa: F401  # MIGRATE: use checkpoint.export
