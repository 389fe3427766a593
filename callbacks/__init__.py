"""Callbacks for our trainers. The three below also work with PaddleNLP's own Trainer."""

from paddle_trainers.callbacks.benchmark import BenchmarkCallback
from paddle_trainers.callbacks.step_line import AverageStatistical
from paddle_trainers.callbacks.uploader import UploaderCallback

__all__ = ["AverageStatistical", "BenchmarkCallback", "UploaderCallback"]
