"""A BERT encoder, a decoder that starts as its copy, and the heads of both stages. Runs on unpadded tokens."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.checkpoint.loading import load_model
from paddle_trainers.checkpoint.task_files import write_transformers
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.errors import UserError
from paddle_trainers.federated.messages import Arrays
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.operands import Heads, Projection, Spans
from paddle_trainers.models.encoders import ACTIVATIONS, KeptPooler
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.heads import Head
from paddle_trainers.models.hub import model_folder
from paddle_trainers.models.tensors import assign, fill, to_array, unique_weights
from paddle_trainers.models.weights import read_weights, write_weights
from paddle_trainers.runners.encoder_layers import EncoderLayers
from paddle_trainers.runners.seq2seq_layers import projections, transformer_block
from paddle_trainers.runners.stacks import Norm, Stack
from paddle_trainers.runners.task_model import TaskModel

Tensor: TypeAlias = paddle.Tensor
nn = paddle.nn
PARTS = ("decoder", "mlm_head", "contrast_head")
DECODER_FILE = "decoder.safetensors"


def _drawn(seed: int, *shape: int) -> Any:
    weight = paddle.create_parameter(shape, "float32", default_initializer=nn.initializer.Constant(0))
    assign(weight, np.random.RandomState(seed).normal(0, 0.02, shape))
    return weight


def _linear(width: int, random: np.random.RandomState) -> Any:
    layer = nn.Linear(width, width)
    layer.weight = _drawn(random.randint(2**31), width, width)
    return layer


def _copy_into(target: Any, source: Any) -> None:
    for name, tensor in source.state_dict().items():
        assign(target.state_dict()[name], to_array(tensor))


def _positions(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([np.arange(length) for length in lengths])


class VocabularyHead(paddle.nn.Layer):
    """BERT's prediction head. `table` is [vocabulary, width]."""

    def __init__(self, config: Any, table: Any, random: np.random.RandomState) -> None:
        super().__init__()
        self.dense, self.table = _linear(config.hidden_size, random), table
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.bias = self.create_parameter([config.vocab_size], is_bias=True)
        self.activation, self.epsilon = ACTIVATIONS[config.hidden_act], config.layer_norm_eps

    def forward(self, states: Tensor) -> Tensor:
        ops = kernels_for()
        x = ops.activate(ops.linear(states, projections(self.dense)), self.activation)
        x = ops.add_layer_norm(x, None, self.norm.weight, self.norm.bias, self.epsilon)[1]
        return ops.linear(x, [Projection(self.table, True, bias=self.bias)])


class Decoder(paddle.nn.Layer):
    """The encoder's weights made causal, with new cross-attention and a head tied to its own embeddings."""

    def __init__(self, encoder: Any, random: np.random.RandomState) -> None:
        super().__init__()
        config = self.config = encoder.config
        self.embeddings, self.layers = type(encoder.embeddings)(config), nn.LayerList()
        _copy_into(self.embeddings, encoder.embeddings)
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size, config.hidden_dropout_prob
        rates = {"attn_dropout": config.attention_probs_dropout_prob, "act_dropout": 0.0}
        for source in encoder.encoder.layers:
            layer = nn.TransformerDecoderLayer(*sizes, **rates, layer_norm_eps=config.layer_norm_eps)
            for name in ("self_attn", "norm1", "linear1", "linear2"):
                _copy_into(getattr(layer, name), getattr(source, name))
            _copy_into(layer.norm3, source.norm2)
            for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
                setattr(layer.cross_attn, name, _linear(config.hidden_size, random))
            self.layers.append(layer)
        self.head = VocabularyHead(config, self.embeddings.word_embeddings.weight, random)

    def stack(self) -> Stack:
        ops, config, tables = kernels_for(), self.config, self.embeddings
        count = config.num_attention_heads
        heads = Heads(count, count, config.hidden_size // count)

        def embed(ids: np.ndarray, positions: np.ndarray) -> Tensor:
            looked_up = {"word": ids, "position": positions, "token_type": 0 * ids}
            words, places, kinds = (
                ops.embedding(getattr(tables, f"{name}_embeddings").weight, paddle.to_tensor(index))
                for name, index in looked_up.items()
            )
            return words + kinds + places

        return Stack(
            ops,
            blocks=[transformer_block(layer) for layer in self.layers],
            heads=heads,
            scale=heads.size**-0.5,
            causal=True,
            activation=ACTIVATIONS[config.hidden_act],
            norm=Norm(tables.layer_norm.weight, tables.layer_norm.bias, config.layer_norm_eps),
            norm_first=False,
            dropout=config.hidden_dropout_prob if self.training else 0.0,
            embed=embed,
        )

    def forward(self, ids: np.ndarray, lengths: np.ndarray, memory: Tensor, memory_lengths: np.ndarray) -> Tensor:
        return self.stack().hidden(ids, _positions(lengths), Spans(lengths), (memory, Spans(memory_lengths)))


class ATCModel(paddle.nn.Layer):
    """`head` describes the classifier, if there is one. `parts` are those of PARTS that are built.

    A part's new weights depend on the seed alone, so all clients start with the same ones.
    """

    def __init__(
        self,
        name_or_path: str,
        head: HeadSpec | None = None,
        *,
        parts: Collection[str] = PARTS,
        layers: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        loaded = load_model(name_or_path)
        self.encoder, self.config, self.base_digest = loaded.backbone, loaded.config, loaded.base_digest
        config, width = self.config, self.config.hidden_size
        if layers and layers > config.num_hidden_layers:
            raise UserError(f"encoder_layers is {layers}, and the model has {config.num_hidden_layers}. Lower it.")
        config.num_hidden_layers = layers or config.num_hidden_layers
        self.encoder.encoder.layers = nn.LayerList(list(self.encoder.encoder.layers)[:layers])
        random = {name: np.random.RandomState([seed, number]) for number, name in enumerate(("pooler", *PARTS))}
        kept, self.encoder.pooler = self.encoder.pooler, nn.Sequential(("dense", _linear(width, random["pooler"])))
        if kept.is_trained:
            _copy_into(self.encoder.pooler, kept)
        if "decoder" in parts:
            self.decoder = Decoder(self.encoder, random["decoder"])
            if (saved := model_folder(name_or_path) / DECODER_FILE).exists():
                fill(unique_weights(self.decoder), read_weights([saved]), saved)
        if "mlm_head" in parts:
            table = _drawn(random["mlm_head"].randint(2**31), config.vocab_size, width)
            self.mlm_head = VocabularyHead(config, table, random["mlm_head"])
        if "contrast_head" in parts:
            first, second = (_linear(width, random["contrast_head"]) for _ in range(2))
            rate = config.hidden_dropout_prob
            self.contrast_head = nn.Sequential(nn.Dropout(rate), first, nn.Tanh(), nn.Dropout(rate), second)
        self.classifier: Any = Head(head, config, causal=False, seed=seed) if head else None
        self.eval()

    def encode(self, rows: Sequences, wanted: np.ndarray | None = None) -> Tensor:
        layers = EncoderLayers(self.encoder)
        return layers.hidden(layers.embed(rows.ids, rows.types, rows.positions), Spans(rows.lengths), wanted)

    def classify(self, rows: Sequences) -> Tensor:
        """Logits for each sequence, or with a span head for each token."""
        states = self.encode(rows, wanted := self.classifier.reads(rows.lengths))
        return self.classifier(states if wanted is None else paddle.tanh(self.encoder.pooler(states)), rows.lengths)

    def represent(self, states: np.ndarray, tokens: np.ndarray) -> Tensor:
        """z of synthetic rows: the mean of the projected states of the decoder, which reads `tokens` and `states`."""
        rows, length, width = states.shape
        lengths = np.full(rows, length)
        hidden = self.decoder(tokens.ravel(), lengths, paddle.to_tensor(states.reshape(-1, width)), lengths)
        return self.contrast_head(hidden).reshape([rows, length, width]).mean(axis=1)

    def arrays(self) -> Arrays:
        """The parameters by name. On a CPU these share the model's memory."""
        return {name: to_array(parameter) for name, parameter in self.named_parameters()}

    def take(self, arrays: Mapping[str, np.ndarray]) -> None:
        parameters = dict(self.named_parameters())
        for name, array in arrays.items():
            assign(parameters[name], array)

    def save(self, folder: Path) -> None:
        """The encoder, as `load_model` and transformers read it, with the classifier or else the decoder's file."""
        encoder = copy.deepcopy(self.encoder)
        encoder.pooler = KeptPooler(self.config.hidden_size)
        _copy_into(encoder.pooler, self.encoder.pooler)
        model = TaskModel(encoder)
        if self.classifier is not None:
            spec = self.classifier.spec
            model.set_head(spec if spec.kind == "span" else replace(spec, depth=2))
            _copy_into(model.head.layers[-1], self.classifier.layers[0])
        elif hasattr(self, "decoder"):
            write_weights(
                folder / DECODER_FILE, {name: to_array(x) for name, x in unique_weights(self.decoder).items()}
            )
        write_transformers(model, folder)
