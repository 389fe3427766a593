"""The costs that a history and a bisection follow, by the names of the gate's findings."""

STEP_TIME = "step time"
PEAK_MEMORY = "peak memory"
