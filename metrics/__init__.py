"""Scores of predictions. Nothing here imports Paddle."""

from paddle_trainers.metrics.accuracy import compute_metrics_not_do_generation
from paddle_trainers.metrics.text import TextScores, compute_metrics

__all__ = ["TextScores", "compute_metrics", "compute_metrics_not_do_generation"]
