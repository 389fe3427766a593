"""The geometry of a finding's plot: a ratio and its interval, beside "no change" and the limit."""

from dataclasses import dataclass

import numpy as np

from paddle_trainers.bench.gate.verdict import Finding


@dataclass(frozen=True)
class IntervalPlot:
    """Positions, as percentages of the plot's width."""

    same: float
    limit: float
    ratio: float
    low: float
    high: float


def interval_plot(finding: Finding) -> IntervalPlot | None:
    """None for a finding that has no ratio or no limit."""
    if finding.ratio is None or finding.tolerance is None:
        return None
    ratio = finding.ratio
    limit = 1 + finding.tolerance
    low = ratio
    high = ratio
    if finding.low is not None and finding.high is not None:
        low = finding.low
        high = finding.high

    # An interval far wider than the question at hand runs off the edge.
    visible = [1 - finding.tolerance, limit + finding.tolerance, ratio, max(low, ratio / 2), min(high, ratio * 2)]
    margin = (max(visible) - min(visible)) * 0.06 or 0.01
    edges = (min(visible) - margin, max(visible) + margin)

    def position(value: float) -> float:
        return round(float(np.interp(value, edges, (0, 100))), 2)

    return IntervalPlot(
        same=position(1), limit=position(limit), ratio=position(ratio), low=position(low), high=position(high)
    )
