"""Results over time, and the drift in them that no single comparison shows.

entries, file    the lines of a history file; reading and appending them
recording        from a folder of results to such lines
ancestry         where a result's commits stand among the recorded ones
chain            which ratios may be multiplied
changes          where a noisy series really moved
trends           from one series to its changes and its drift
series           a history's jobs, each with its trends
sentences, page  all that for people
"""
