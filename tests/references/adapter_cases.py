"""The adapters on which we are compared with the `adapters` library, and the tiny models under them."""

from pathlib import Path

import numpy as np

from tests import tiny, tiny_seq2seq, tiny_tasks

FOLDER = Path(__file__).with_name("adapters")
MODELS = {
    "bert": tiny_tasks.write_encoder,
    "llama": lambda to: tiny.write_model(to, pad_token_id=0),
    "t5": lambda to: tiny_seq2seq.write_model(to, "flan"),
    "bart": lambda to: tiny_seq2seq.write_model(to, "bart"),
}
# Each adapter's preset and options.
ADAPTERS = {
    "seq": ("seq_bn", {}),
    "seq2": ("seq_bn", {}),
    "both": ("double_seq_bn", {}),
    "par": ("par_bn", {"reduction_factor": 8}),
    "lora": ("lora", {"r": 2, "alpha": 3, "intermediate_lora": True}),
}
BERT_ADAPTERS = {
    "both2": ("double_seq_bn", {}),
    "scaled": ("scaled_par_bn", {"reduction_factor": 8, "leave_out": [0]}),
    "options": (
        "double_seq_bn",
        {"ln_after": True, "scaling": "channel", "non_linearity": "gelu", "reduction_factor": {"1": 4, "default": 64}},
    ),
    "gated": ("seq_bn", {"use_gating": True, "ln_before": True}),
}
FUSIONS = {"seq,seq2": "dynamic"}
BERT_FUSIONS = {"both,both2": "static"}
STACK = ["seq", "both"]
# The library's method for each kind of head, and its options.
HEADS = {
    "single_label": ("classification", {"num_labels": 3, "id2label": {0: "x", 1: "y", 2: "z"}}),
    "regression": ("classification", {"num_labels": 1, "layers": 1}),
    "multi_label": ("classification", {"num_labels": 2, "multilabel": True, "layers": 3}),
    "tagging": ("tagging", {"num_labels": 3}),
    "multiple_choice": ("multiple_choice", {"num_choices": 2}),
    "span": ("qa", {}),
}


def adapters_for(model):
    return ADAPTERS | (BERT_ADAPTERS if model == "bert" else {})


def fusions_for(model):
    return FUSIONS | (BERT_FUSIONS if model == "bert" else {})


def heads_for(model):
    return {"bert": list(HEADS), "llama": ["single_label"]}.get(model, [])


def batch(model):
    """Two rows with no padding, which the library's gate would count."""
    ids = np.random.RandomState(0).randint(4, 90, (2, 5))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return inputs | ({"decoder_input_ids": ids[:, :1:-1].copy()} if model in ("t5", "bart") else {})
