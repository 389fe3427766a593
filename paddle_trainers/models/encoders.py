"""PaddleNLP's BertModel, made to compute what BERT and its relatives compute in transformers."""

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.transformers import BertConfig, BertModel

from paddle_trainers.models.family import ACTIVATIONS
from paddle_trainers.models.patches import set_layer_norm_epsilon


class RobertaConfig(BertConfig):
    model_type = "roberta"


class XlmRobertaConfig(BertConfig):
    model_type = "xlm-roberta"


class KeptPooler(paddle.nn.Layer):
    """BERT's pooler, which here is the first layer of a head. This copy is never run: new heads start from it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = paddle.nn.Layer()
        self.dense.register_buffer("weight", paddle.zeros([width, width]))
        self.dense.register_buffer("bias", paddle.zeros([width]))

    @property
    def is_trained(self) -> bool:
        return bool(self.dense.weight.astype("bool").any())

    def forward(self, states: paddle.Tensor) -> None:
        return None


def _gelu_tanh(x: paddle.Tensor) -> paddle.Tensor:
    return paddle.nn.functional.gelu(x, approximate=True)


_FUNCTIONS = {"gelu": paddle.nn.functional.gelu, "relu": paddle.nn.functional.relu, "gelu_tanh": _gelu_tanh}


def build_encoder(config: BertConfig) -> BertModel:
    hidden_act = config.hidden_act
    config.hidden_act = "gelu"  # The constructor looks this up in paddle.nn.functional, which lacks gelu_new.
    encoder = BertModel(config)
    encoder.config.hidden_act = hidden_act
    for layer in encoder.encoder.layers:
        layer.activation = _FUNCTIONS[ACTIVATIONS[hidden_act]]
    encoder.pooler = KeptPooler(config.hidden_size)
    set_layer_norm_epsilon(encoder, config.layer_norm_eps)
    return encoder
