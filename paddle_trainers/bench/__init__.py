"""Benchmark records, the regression gate and reports. Nothing here imports Paddle.

    records/   what a run leaves behind, written and read
    gate/      judges the runs of a candidate against those of a base
    launch/    runs jobs in fresh processes
    reports/   turns runs and verdicts into pages, tables and other tools' files
    history/   keeps results over time, and finds drift in them

`gate` builds on `records`. `launch` and `reports` build on both, and not on each other. `history` builds on
`reports`.
"""
