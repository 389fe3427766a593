"""Decides how each weight of a model is held, as it arrives from the files."""

import ml_dtypes
import numpy as np

from paddle_trainers.config.quantization import Quantization
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.projection import Projection
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.frozen.layers import Bfloat16Linear, QuantizedLinear, widen_embedding, widen_head
from paddle_trainers.models.frozen.quantize import NF4Matrix, quantized_projection
from paddle_trainers.models.tensors import allocate, assign, to_array

_RANDOM_SPREAD = 0.02


def block_linears(model: nn.Layer) -> dict[str, nn.Linear]:
    """The linear layers that can be quantized, by path: those of the backbone, and so no head."""
    family = family_of_model(model)
    return {
        path: layer
        for path, layer in model.named_sublayers()
        if type(layer) is nn.Linear and path.startswith(f"{family.backbone_name}.") and ".pooler." not in path
    }


def bfloat16_weights(model: nn.Layer) -> list[paddle.Tensor]:
    """The weights that can stay in bfloat16 while the model computes in float32, which only a CPU's ops do."""
    family = family_of_model(model)
    if paddle.get_device() != "cpu" or model.config.dtype != "float32" or not family.is_supported:
        return []
    layers = list(block_linears(model).values())
    if not family.is_encoder_decoder:  # whose own `forward` reads the table of tokens directly
        layers.append(model.get_input_embeddings())
    if family.is_decoder and model.lm_head is not None:
        layers.append(model.lm_head)
    return [layer.weight for layer in layers]


def mark_quantized(model: nn.Layer, quantization: Quantization) -> None:
    """Gives a model with no memory for its weights the layers that it will have. They have shapes, and no codes."""
    layers = dict(model.named_sublayers())
    for path, linear in block_linears(model).items():
        parent, _, name = path.rpartition(".")
        setattr(layers[parent], name, QuantizedLinear(Projection(linear.weight), linear.bias, quantization))


class WeightStore:
    """`put` takes each weight of a model that has no memory for them yet.

    Files that are `prequantized` have chosen which layers are. Without a `quantization`, those are expanded. If it
    `rounds`, a frozen matrix that could stay in bfloat16 is held so, whatever its file has.
    """

    def __init__(
        self, model: nn.Layer, *, frozen: bool, quantization: Quantization | None, prequantized: bool, rounds: bool
    ) -> None:
        self.model = model
        self.quantization = quantization
        self.layers = dict(model.named_sublayers())
        self.linear_paths = {id(layer.weight): path for path, layer in block_linears(model).items()}
        self.may_stay_bfloat16 = {id(weight) for weight in bfloat16_weights(model)} if frozen else set()
        self.prequantized = prequantized
        self.rounds = rounds

    def put(self, weight: paddle.Tensor, stored: np.ndarray | NF4Matrix) -> None:
        path = self.linear_paths.get(id(weight))
        if isinstance(stored, NF4Matrix):
            if path and self.quantization:
                bias = self.layers[path].bias
                self._replace(path, QuantizedLinear(stored.projection(weight.dtype), bias, stored.quantization))
            else:
                assign(weight, to_array(stored.projection(paddle.float32).dense_weight().contiguous()))
        elif path and self.quantization and not self.prequantized:
            projection = quantized_projection(stored.T, self.quantization, weight.dtype)
            self._replace(path, QuantizedLinear(projection, self.layers[path].bias, self.quantization))
        else:
            if (self.rounds or stored.dtype == ml_dtypes.bfloat16) and id(weight) in self.may_stay_bfloat16:
                self._narrow(weight, path)
            assign(weight, stored)

    def put_random(self, dtype: str) -> None:
        """Fills the model as if from files of this type. It is for measuring speed and memory, and takes seconds.

        A matrix is a window that slides along one run of normal values, a step for each row.
        """
        for weight in self.model.parameters():
            if weight.ndim != 2:
                weight.initialize()
                continue
            rows, columns = weight.shape
            values = np.random.normal(0, _RANDOM_SPREAD, rows + columns - 1).astype(dtype)
            self.put(weight, np.lib.stride_tricks.sliding_window_view(values, columns))

    def _narrow(self, weight: paddle.Tensor, linear_path: str | None) -> None:
        allocate(weight, weight.shape, paddle.bfloat16)
        if linear_path:
            self._replace(linear_path, Bfloat16Linear(self.layers[linear_path]))
            return
        embedding = self.model.get_input_embeddings()
        if embedding.weight is weight:
            widen_embedding(embedding)
        lm_head = getattr(self.model, "lm_head", None)
        if lm_head is not None and lm_head.weight is weight:
            widen_head(lm_head)

    def _replace(self, path: str, layer: nn.Layer) -> None:
        parent, _, name = path.rpartition(".")
        setattr(self.layers[parent], name, layer)
