"""Causal language models. A family translates its config into `DecoderOptions`, which describe one block.

options.py      what the block can do
family.py       `DecoderFamily`, of which each decoder in models/families/ is a subclass
model.py        the model that the options describe, in plain Paddle: its `forward` is the stock path
description.py  the same model as the fast path takes it
paddlenlp.py    Llama, Mistral and Qwen2, which keep PaddleNLP's own class wherever that computes them
"""
