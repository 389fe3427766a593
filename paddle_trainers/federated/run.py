# MIGRATE: use paddle_trainers.federated.in_process
from paddle_trainers.federated.in_process import run_in_process

__all__ = ["run_in_process"]
