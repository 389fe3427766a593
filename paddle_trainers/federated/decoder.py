"""The parts that ATC adds to a BERT: a decoder that starts as the encoder's copy, and a head over the vocabulary."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.kernels.projection import Projection, projection_of
from paddle_trainers.models.block import EmbeddingSpec, NormSpec, StackSpec, describe_paddle_block
from paddle_trainers.models.family import ACTIVATIONS
from paddle_trainers.models.tensors import assign, fill, to_array
from paddle_trainers.models.weights import read_weights, weight_files
from paddle_trainers.runners.transformer import EncoderMemory, TransformerStack

if TYPE_CHECKING:
    from paddlenlp.transformers import BertConfig, BertModel

Tensor: TypeAlias = paddle.Tensor
INITIALIZER_RANGE = 0.02
# BERT's own prediction head, as transformers stores it, and our names for its parameters.
_PRETRAINED_HEAD = {
    "cls.predictions.transform.dense.weight": "dense.weight",
    "cls.predictions.transform.dense.bias": "dense.bias",
    "cls.predictions.transform.LayerNorm.weight": "norm.weight",
    "cls.predictions.transform.LayerNorm.gamma": "norm.weight",
    "cls.predictions.transform.LayerNorm.bias": "norm.bias",
    "cls.predictions.transform.LayerNorm.beta": "norm.bias",
    "cls.predictions.bias": "bias",
}


def random_weight(shape: tuple[int, int], random: np.random.RandomState) -> Tensor:
    """A parameter that NumPy draws, so that it is the same on every device."""
    seed = random.randint(2**31)
    weight = paddle.create_parameter(shape, "float32", default_initializer=nn.initializer.Constant(0))
    assign(weight, np.random.RandomState(seed).normal(0, INITIALIZER_RANGE, shape))
    return weight


def random_linear(width: int, random: np.random.RandomState) -> paddle.nn.Linear:
    layer = nn.Linear(width, width)
    layer.weight = random_weight((width, width), random)
    return layer


def copy_weights(source: paddle.nn.Layer, target: paddle.nn.Layer) -> None:
    targets = target.state_dict()
    for name, tensor in source.state_dict().items():
        assign(targets[name], to_array(tensor))


def as_float32(x: Tensor) -> Tensor:
    """Under mixed precision, a GPU's outputs are in bfloat16."""
    return x if x.dtype == paddle.float32 else x.astype("float32")


class KernelLayer(paddle.nn.Layer):
    """A layer that calls the kernels itself, in the precision that its trainer has set."""

    precision = "float32"


class VocabularyHead(KernelLayer):
    """BERT's prediction head. `table` is [vocabulary, width]."""

    def __init__(self, config: "BertConfig", table: Tensor, random: np.random.RandomState) -> None:
        super().__init__()
        self.dense = random_linear(config.hidden_size, random)
        self.table = table
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.bias = self.create_parameter([config.vocab_size], is_bias=True)
        self.activation = ACTIVATIONS[config.hidden_act]
        self.epsilon = config.layer_norm_eps

    def load_pretrained(self, folder: Path) -> None:
        """Takes the checkpoint's own prediction head, if it has one. Unlike a new one, that fits the embeddings."""
        stored = read_weights(weight_files(folder), only=_PRETRAINED_HEAD)
        arrays = [(_PRETRAINED_HEAD[name], array.T) for name, array in stored]  # transformers has [out, in]
        parameters = dict(self.named_parameters())
        fill(parameters, arrays, folder, optional=parameters)

    def forward(self, states: Tensor) -> Tensor:
        ops = kernels_for(self.precision)
        x = ops.linear(states, [projection_of(self.dense)])
        x = ops.activate(x, self.activation)
        _, x = ops.add_layer_norm(x, None, self.norm.weight, self.norm.bias, self.epsilon)
        return as_float32(ops.linear(x, [Projection(self.table, transposed=True, bias=self.bias)]))


def _decoder_layer(
    encoder_layer: paddle.nn.TransformerEncoderLayer, config: "BertConfig", random: np.random.RandomState
) -> paddle.nn.TransformerDecoderLayer:
    layer = nn.TransformerDecoderLayer(
        d_model=config.hidden_size,
        nhead=config.num_attention_heads,
        dim_feedforward=config.intermediate_size,
        dropout=config.hidden_dropout_prob,
        attn_dropout=config.attention_probs_dropout_prob,
        act_dropout=0.0,
        layer_norm_eps=config.layer_norm_eps,
    )
    copy_weights(encoder_layer.self_attn, layer.self_attn)
    copy_weights(encoder_layer.norm1, layer.norm1)
    copy_weights(encoder_layer.linear1, layer.linear1)
    copy_weights(encoder_layer.linear2, layer.linear2)
    copy_weights(encoder_layer.norm2, layer.norm3)  # a decoder layer's norm2 follows its cross-attention
    for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
        setattr(layer.cross_attn, name, random_linear(config.hidden_size, random))
    return layer


class ATCDecoder(KernelLayer):
    """The encoder's weights made causal, with new cross-attention and a head tied to its own embeddings."""

    def __init__(self, encoder: "BertModel", random: np.random.RandomState) -> None:
        super().__init__()
        self.config = encoder.config
        self.embeddings = type(encoder.embeddings)(self.config)
        copy_weights(encoder.embeddings, self.embeddings)
        self.layers = nn.LayerList([_decoder_layer(layer, self.config, random) for layer in encoder.encoder.layers])
        self.head = VocabularyHead(self.config, self.embeddings.word_embeddings.weight, random)

    def copy_self_attention(self) -> None:
        """Into the cross-attention. Random weights take many steps to read the source at all; these already attend."""
        for layer in self.layers:
            copy_weights(layer.self_attn, layer.cross_attn)

    def stack(self) -> TransformerStack:
        """The decoder as it is now, on the fast path: make one for each batch."""
        config = self.config
        tables = self.embeddings
        embedding = EmbeddingSpec(
            tokens=tables.word_embeddings.weight,
            token_types=tables.token_type_embeddings.weight,
            positions=tables.position_embeddings.weight,
            norm=NormSpec(tables.layer_norm.weight, tables.layer_norm.bias, config.layer_norm_eps),
            dropout=config.hidden_dropout_prob if self.training else 0.0,
        )
        spec = StackSpec(
            embedding=embedding,
            blocks=[describe_paddle_block(layer, ACTIVATIONS[config.hidden_act]) for layer in self.layers],
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_attention_heads,
            head_dim=config.hidden_size // config.num_attention_heads,
            causal=True,
            norm_first=False,
        )
        return TransformerStack(spec, self.precision)

    def forward(self, ids: np.ndarray, lengths: np.ndarray, memory: Tensor, memory_lengths: np.ndarray) -> Tensor:
        """The final states of rows laid end to end. Each attends to its own row of the encoder's states, `memory`."""
        positions = np.concatenate([np.arange(length) for length in lengths])
        spans = Spans(lengths)
        encoder_memory = EncoderMemory(source_spans=Spans(memory_lengths), target_spans=spans, states=memory)
        return self.stack().hidden_states(ids, positions, spans, memory=encoder_memory)
