"""Weights that are not trained, held in less memory than float32: in their file's bfloat16, or quantized.

quantize.py makes the codes, and bitsandbytes.py reads them from files. layers.py has the layers that hold such weights,
and store.py puts those into a model while it loads.
"""
