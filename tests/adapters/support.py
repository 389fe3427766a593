import numpy as np

from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.adapters.sites import backbone_of
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.models.tensors import assign
from paddle_trainers.runners.fast_model import FastEncoder, stacks_of
from paddle_trainers.runners.transformer import EncoderMemory
from tests.references import adapter_cases as cases
from tests.references.task_cases import probe


def randomise(model, size=0.2):
    random = np.random.RandomState(0)
    for parameter in adapters_of(model).parameters():
        assign(parameter, parameter.numpy() + size * random.normal(size=parameter.shape))
    return model


def _unpadded(ids):
    return ids.ravel(), np.tile(np.arange(ids.shape[1]), len(ids)), Spans(np.full(len(ids), ids.shape[1]))


def states(model, fast=False, recompute=False):
    """The final states of the reference batch, as [tokens, width]."""
    kind = model.config.model_type
    batch = cases.batch(kind)
    ids, positions, spans = _unpadded(batch["input_ids"])
    if not fast:
        adapters = adapters_of(model)
        if adapters is not None:
            adapters.token_mask = batch["attention_mask"] > 0
        inputs = {key: paddle.to_tensor(value) for key, value in batch.items()}
        return backbone_of(model)(**inputs, use_cache=False, return_dict=True).last_hidden_state.flatten(0, 1)
    if kind == "bert":
        ones = np.ones_like(spans.lengths)
        rows = Sequences(ids, 0 * ids, spans.lengths, labels=ones, sizes=ones)
        return FastEncoder(model.bert).encode(rows, recompute=recompute)
    encoder, decoder = stacks_of(backbone_of(model))
    if encoder is None:
        return decoder.hidden_states(ids, positions, spans, recompute=recompute)
    encoded = encoder.hidden_states(ids, positions, spans, recompute=recompute)
    target_ids, target_positions, target_spans = _unpadded(batch["decoder_input_ids"])
    memory = EncoderMemory(spans, target_spans, encoded)
    return decoder.hidden_states(target_ids, target_positions, target_spans, memory=memory, recompute=recompute)


def gradients(model, **options):
    outputs = states(model, **options)
    paddle.autograd.backward(outputs, paddle.to_tensor(probe(outputs.shape)))
    found = {path: p.grad.numpy() for path, p in model.named_parameters() if p.grad is not None and not p.stop_gradient}
    model.clear_gradients()
    return found


def assert_close(first, second, tolerance=2e-4):
    first, second = (x.numpy() if hasattr(x, "numpy") else np.asarray(x) for x in (first, second))
    np.testing.assert_allclose(first.ravel(), second.ravel(), atol=tolerance * max(1, abs(second).max()))
