"""A model on a batch: the fast path or the stock path.

`choice` picks the path. `causal_lm`, `seq2seq` and `labelled` run a batch on either. On the fast path, `fast_model`
turns a family's description into the stacks of `transformer`, and `token_loss` takes the loss over the vocabulary.
"""
