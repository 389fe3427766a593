"""The models and inputs on which task models are compared with transformers."""

import numpy as np

from tests.tiny_tasks import write_decoder, write_encoder, write_pooling

_ROBERTA = {"type_vocab_size": 1, "pad_token_id": 1}
_MISTRAL = {"model_type": "mistral", "tie_word_embeddings": False}
MODELS = {
    "bert": lambda to: write_encoder(to, "BertForSequenceClassification", 3),
    "bert_score": lambda to: write_encoder(to, "BertForSequenceClassification", 1, hidden_act="gelu_new"),
    "bert_span": lambda to: write_encoder(to, "BertForQuestionAnswering", hidden_act="relu"),
    "bert_mean": lambda to: write_pooling(write_encoder(to), "mean_tokens"),
    "bert_max": lambda to: write_pooling(write_encoder(to), "max_tokens"),
    "bert_tags": lambda to: write_encoder(to, "BertForTokenClassification", 3),
    "bert_choice": lambda to: write_encoder(to, "BertForMultipleChoice"),
    "llama_tags": lambda to: write_decoder(to, "LlamaForTokenClassification", 3),
    "roberta": lambda to: write_encoder(to, "RobertaForSequenceClassification", model_type="roberta", **_ROBERTA),
    "xlm_span": lambda to: write_encoder(to, "XLMRobertaForQuestionAnswering", model_type="xlm-roberta", **_ROBERTA),
    "llama": lambda to: write_decoder(to, "LlamaForSequenceClassification", 3),
    "llama_span": lambda to: write_decoder(to, "LlamaForQuestionAnswering"),
    "llama_last": lambda to: write_pooling(write_decoder(to, "LlamaModel"), "lasttoken"),
    "qwen2": lambda to: write_decoder(to, "Qwen2ForSequenceClassification", model_type="qwen2"),
    "qwen2_span": lambda to: write_decoder(to, "Qwen2ForQuestionAnswering", model_type="qwen2"),
    "mistral_span": lambda to: write_decoder(to, "MistralForQuestionAnswering", **_MISTRAL),
}
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin had 3,520,031 registered inhabitants in 2015.",
    "Berlin is well known for its museums.",
    "The Thames flows through London, where about nine million people live. " * 60,
]


def batch(name):
    """Three rows, padded on the right."""
    real = np.arange(7) < np.array([[7], [2], [5]])
    ids = np.where(real, np.random.RandomState(0).randint(4, 90, real.shape), int(name.startswith(("roberta", "xlm"))))
    types = {"token_type_ids": real * (np.arange(7) > 2).astype(np.int64)} if name.startswith("bert") else {}
    return {"input_ids": ids, "attention_mask": real.astype(np.int64), **types}


def probe(shape):
    """The gradient that is sent back through the outputs."""
    return np.random.RandomState(1).normal(size=shape).astype(np.float32)
