"""The costs that the gate judges by their ratio, and that a history and a bisection follow."""

STEP_TIME = "step time"
PEAK_MEMORY = "peak memory"
