"""A BERT encoder, a decoder that starts as its copy, and the heads of both stages. Runs on unpadded tokens."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from paddle_trainers.checkpoint.export import write_transformers
from paddle_trainers.checkpoint.loading import load_model
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.errors import UserError
from paddle_trainers.federated.decoder import (
    ATCDecoder,
    KernelLayer,
    VocabularyHead,
    as_float32,
    copy_weights,
    random_linear,
    random_weight,
)
from paddle_trainers.federated.messages import Arrays
from paddle_trainers.framework import nn, paddle
from paddle_trainers.models.encoders import KeptPooler
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.heads import Head
from paddle_trainers.models.hub import model_folder
from paddle_trainers.models.tensors import assign, fill, peek, to_array, unique_weights
from paddle_trainers.models.weights import read_weights, write_weights
from paddle_trainers.runners.fast_model import FastEncoder
from paddle_trainers.runners.task_model import TaskModel

Tensor: TypeAlias = paddle.Tensor
PARTS = ("decoder", "mlm_head", "contrast_head")
DECODER_FILE = "decoder.safetensors"


def _random_for(part: str, seed: int) -> np.random.RandomState:
    """A generator of the part's own, so that its weights do not depend on which other parts are built."""
    number = ("pooler", *PARTS).index(part)
    return np.random.RandomState([seed, number])


class ATCModel(KernelLayer):
    """`head` describes the classifier, if there is one. `parts` are those of PARTS that are built.

    `layers` keeps only so many of the encoder's first layers. A part's new weights depend on the seed alone, so all
    clients start with the same ones.

    The decoder starts as the encoder's copy, made causal, with the checkpoint's prediction head tied to its embeddings.
    Its cross-attention is new, or with `copy_cross_attention` a copy of its self-attention. A folder that a seq2seq
    client has written gives its trained decoder instead.
    """

    def __init__(
        self,
        name_or_path: str,
        head: HeadSpec | None = None,
        *,
        parts: Collection[str] = PARTS,
        layers: int | None = None,
        seed: int = 0,
        copy_cross_attention: bool = False,
    ) -> None:
        super().__init__()
        pretrained = load_model(name_or_path)
        self.encoder = pretrained.backbone
        self.config = pretrained.config
        assert pretrained.base_digest is not None  # only a model with random weights has none
        self.base_digest = pretrained.base_digest
        self._keep_first_layers(layers)
        self._make_pooler_trainable(_random_for("pooler", seed))
        if "decoder" in parts:
            self.decoder = ATCDecoder(self.encoder, _random_for("decoder", seed))
            self._start_decoder(model_folder(name_or_path), copy_cross_attention)
        if "mlm_head" in parts:
            self.mlm_head = self._build_mlm_head(_random_for("mlm_head", seed))
        if "contrast_head" in parts:
            self.contrast_head = self._build_contrast_head(_random_for("contrast_head", seed))
        self.classifier = Head(head, self.config, causal=False, seed=seed) if head else None
        self.eval()

    def _keep_first_layers(self, count: int | None) -> None:
        available = self.config.num_hidden_layers
        if count and count > available:
            raise UserError(f"encoder_layers is {count}, and the model has {available}. Lower it.")
        self.config.num_hidden_layers = count or available
        self.encoder.encoder.layers = nn.LayerList(list(self.encoder.encoder.layers)[:count])

    def _make_pooler_trainable(self, random: np.random.RandomState) -> None:
        """The loaded pooler only keeps its weights, and a checkpoint may have none."""
        loaded = self.encoder.pooler
        self.encoder.pooler = nn.Sequential(("dense", random_linear(self.config.hidden_size, random)))
        if loaded.is_trained:
            copy_weights(loaded, self.encoder.pooler)

    def _start_decoder(self, folder: Path, copy_cross_attention: bool) -> None:
        saved = folder / DECODER_FILE
        if saved.exists():
            fill(unique_weights(self.decoder), read_weights([saved]), saved)
            return
        self.decoder.head.load_pretrained(folder)
        if copy_cross_attention:
            self.decoder.copy_self_attention()

    def _build_mlm_head(self, random: np.random.RandomState) -> VocabularyHead:
        table = random_weight((self.config.vocab_size, self.config.hidden_size), random)
        return VocabularyHead(self.config, table, random)

    def _build_contrast_head(self, random: np.random.RandomState) -> paddle.nn.Sequential:
        width = self.config.hidden_size
        dropout = self.config.hidden_dropout_prob
        return nn.Sequential(
            nn.Dropout(dropout),
            random_linear(width, random),
            nn.Tanh(),
            nn.Dropout(dropout),
            random_linear(width, random),
        )

    def use_precision(self, precision: str) -> None:
        for layer in self.sublayers(include_self=True):
            if isinstance(layer, KernelLayer):
                layer.precision = precision

    def encode(self, rows: Sequences, wanted: np.ndarray | None = None) -> Tensor:
        """The encoder's final state of each token, or of the one `wanted` token of each sequence."""
        return FastEncoder(self.encoder, self.precision).encode(rows, wanted)

    def classify(self, rows: Sequences) -> Tensor:
        """Logits for each sequence, or with a span head for each token."""
        if self.classifier is None:
            raise UserError("This ATCModel has no classifier. Build it with a head.")
        first_tokens = self.classifier.reads(rows.lengths)
        states = self.encode(rows, first_tokens)
        if first_tokens is not None:
            states = paddle.tanh(self.encoder.pooler(states))
        return as_float32(self.classifier(states, rows.lengths))

    def represent(self, states: np.ndarray, tokens: np.ndarray) -> Tensor:
        """z of synthetic rows: the mean of the projected states of the decoder, which reads `tokens` and `states`."""
        rows, length, width = states.shape
        lengths = np.full(rows, length)
        memory = paddle.to_tensor(states.reshape(-1, width))
        hidden = self.decoder(tokens.ravel(), lengths, memory, lengths)
        return as_float32(self.contrast_head(hidden)).reshape([rows, length, width]).mean(axis=1)

    def views(self) -> Arrays:
        """The parameters by name, to be read before they change. On a CPU this makes no copy."""
        return {name: peek(parameter) for name, parameter in self.named_parameters()}

    def arrays(self) -> Arrays:
        """Copies of the parameters, by name."""
        return {name: to_array(parameter) for name, parameter in self.named_parameters()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Overwrites the named parameters, and leaves the others."""
        parameters = dict(self.named_parameters())
        for name, array in arrays.items():
            assign(parameters[name], array)

    def save(self, folder: Path) -> None:
        """The encoder, as `load_model` and transformers read it, with the classifier or else the decoder's file."""
        encoder = copy.deepcopy(self.encoder)
        encoder.pooler = KeptPooler(self.config.hidden_size)
        copy_weights(self.encoder.pooler, encoder.pooler)
        model = TaskModel(encoder)
        if self.classifier is not None:
            spec = self.classifier.spec
            if spec.kind != "span":
                spec = replace(spec, depth=2)  # a TaskModel counts the pooler as its head's first layer
            model.set_head(spec)
            copy_weights(self.classifier.layers[0], model.head.layers[-1])
        elif hasattr(self, "decoder"):
            weights = {name: to_array(tensor) for name, tensor in unique_weights(self.decoder).items()}
            write_weights(folder / DECODER_FILE, weights)
        write_transformers(model, folder)
