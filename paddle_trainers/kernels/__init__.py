"""The ops of the fast path. Each has a reference in plain Paddle that defines it, and may have a fused version.

reference.py    what each op computes
dispatch.py     `Kernels`: for each op the fused version if it agrees with the reference (probes.py), else that
operands.py     what the ops take besides tensors; projection.py has the weights of `linear`
recording.py    turns the native calls of a decoding step into one
cpu/, cuda.py   the fused versions. Those of the CPU call the C++ here (native.py), built on first use (build.py)
"""
