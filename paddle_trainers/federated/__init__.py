"""Assign-Then-Contrast (ATC): clients with different tasks improve one encoder and keep their files.

`server/` runs the rounds and `client/` answers its requests; the two know each other only through `messages.py`.
`in_process.py` joins them in one process, and `flower.py` across machines, with the help of `network/`.
The other modules are the model and its training, which one client can also use alone.
"""
