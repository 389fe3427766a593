"""What a family of models declares. Each file of models/families/ has one subclass of `ModelFamily`.

Commands that need no Paddle read configs too, so a family imports Paddle only inside the methods that use it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paddle_trainers.errors import UserError
from paddle_trainers.models.block import FastPathSpec
from paddle_trainers.models.weight_names import NameTable
from paddle_trainers.models.weights import NamedArray, StoredWeights

if TYPE_CHECKING:
    from paddle import Tensor
    from paddle.nn import Layer
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel

LM_HEAD_WEIGHT = "lm_head.weight"
# From an activation's name in transformers to its name in the kernels.
ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


class ModelKind(Enum):
    DECODER = "decoder"
    ENCODER = "encoder"
    ENCODER_DECODER = "encoder-decoder"


class SublayerEnds(NamedTuple):
    """Where a layer's attention or feed-forward begins and ends, for the hooks that run adapters.

    The sublayer's input is that of `first`, and its output is that of `last`. In a feed-forward that has a
    `closing_norm`, `first` is the norm before it, whose output is the input. Neither is ever a linear layer, since
    LoRA replaces those.
    """

    first: Layer
    last: Layer
    closing_norm: Layer | None = None  # of input + output, in a model whose norms follow its sublayers


class ExportedWeight(NamedTuple):
    tensor: Tensor
    transposed: bool


class ModelFamily(ABC):
    """The facts about one `model_type`.

    `settings` is the content of a config.json, and `config` is PaddleNLP's object. A weight's name is its path in
    PaddleNLP's model, and its torch name is what transformers calls it.
    """

    model_type: str
    kind: ModelKind
    class_prefix: str  # how the names of its classes begin in transformers, as in LlamaForCausalLM
    is_supported = True  # false only for the fallback, which stands for every type that has no family

    backbone_name: str  # the attribute of PaddleNLP's model that holds the layers
    torch_backbone_name: str  # the same in transformers; empty if the layers are the model's own attributes
    backbone_aliases: tuple[str, ...] = ()  # what else files call it
    backbone_parts: tuple[str, ...] = ()  # its attributes, with which the names begin in a file of the backbone alone
    layer_names = NameTable({})  # paths within the backbone
    outer_names = NameTable({})  # paths outside it
    table_names: tuple[str, ...] = ("embed",)  # a matrix with one of these in its name is no linear layer's
    builds_lazily = True  # whether the model can be built with no memory for its weights, which loading then gives

    @property
    def is_decoder(self) -> bool:
        return self.kind is ModelKind.DECODER

    @property
    def is_encoder(self) -> bool:
        return self.kind is ModelKind.ENCODER

    @property
    def is_encoder_decoder(self) -> bool:
        return self.kind is ModelKind.ENCODER_DECODER

    @property
    def takes_heads(self) -> bool:
        """Whether a task's head can be put on it."""
        return self.is_supported and not self.is_encoder_decoder

    @property
    def architecture(self) -> str:
        """The class of transformers that stands for `model_class`."""
        return self.model_class().__name__

    # The config

    @abstractmethod
    def read_settings(self, settings: dict[str, Any], path: Path) -> dict[str, Any]:
        """Refuses what the model would compute wrongly, and returns the settings in the keys that PaddleNLP reads."""

    @abstractmethod
    def paddle_config(
        self, settings: Mapping[str, Any], folder: Path, overrides: Mapping[str, Any]
    ) -> PretrainedConfig:
        """The config to build the model with. `overrides` hold the dtype, and win over the settings."""

    @abstractmethod
    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        """The model's part of an exported config.json, in the keys of transformers 4, which 5 reads too."""

    def generation_settings(self, config: PretrainedConfig) -> dict[str, Any]:
        """What the config itself has for an exported generation_config.json."""
        return {}

    def check_loadable(self, folder: Path, *, with_heads: bool, pretrained: bool) -> None:  # noqa: B027 (optional)
        """Refuses a folder that cannot be loaded, though its config can be read."""

    def check_exportable(self, settings: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """Refuses a model that transformers would compute differently."""

    def context_length(self, settings: Mapping[str, Any]) -> int | None:
        """The most positions that the model's tables cover; None if there is no limit."""
        length = settings.get("max_position_embeddings")
        scaling = settings.get("rope_scaling_type")
        if not length or settings.get("alibi") or scaling == "dynamic_ntk":
            return None
        factor = settings.get("rope_scaling_factor", 1) if scaling else 1
        return int(length * factor)

    def short_context_length(self, settings: Mapping[str, Any]) -> int | None:
        """The length beyond which all of a row's tokens get other positions, if there is one."""
        return None

    def first_position(self, settings: Mapping[str, Any]) -> int:
        """The position id of a row's first token."""
        return 0

    def decoder_start_id(self, config: PretrainedConfig) -> int | None:
        """The token that an encoder-decoder's text follows."""
        start_id = getattr(config, "decoder_start_token_id", None)
        return getattr(config, "bos_token_id", None) if start_id is None else start_id

    def hidden_size(self, config: PretrainedConfig) -> int:
        return config.hidden_size

    def attention_dropout(self, config: PretrainedConfig) -> float:
        return getattr(config, "attention_dropout", None) or 0.0

    def encoder_layer_count(self, config: PretrainedConfig) -> int:
        """How many layers come before an encoder-decoder's decoder; 0 for any other model."""
        return 0

    # The model

    @abstractmethod
    def model_class(self) -> type[PretrainedModel]:
        """What `build` makes: a model with its language-model head, or an encoder alone."""

    def build(self, config: PretrainedConfig) -> PretrainedModel:
        return self.model_class()(config)

    def fast_path(self, config: PretrainedConfig | None = None) -> FastPathSpec | None:
        """The model's layers as options of the shared block. Without them, the model's own `forward` runs."""
        return None

    @abstractmethod
    def sublayer_ends(self, backbone: Layer) -> list[tuple[SublayerEnds, SublayerEnds]]:
        """Each layer's attention and feed-forward. A decoder's layers follow its encoder's."""

    # The weights

    def paddle_name(self, stored_name: str, *, from_torch: bool = True) -> str:
        """The name of a weight or layer of a file, which may call the backbone otherwise or hold it alone."""
        first, _, rest = stored_name.partition(".")
        if first in (self.backbone_name, self.torch_backbone_name, *self.backbone_aliases):
            inner = rest
        elif first in self.backbone_parts:
            inner = stored_name
        else:
            return self.outer_names.to_paddle(stored_name) if from_torch else stored_name
        if from_torch:
            inner = self.layer_names.to_paddle(inner)
        return f"{self.backbone_name}.{inner}"

    def torch_name(self, name: str, architecture: str | None = None) -> str:
        """What transformers calls a weight or layer: in its class `architecture`, or else in its usual one."""
        first, _, rest = name.partition(".")
        if first != self.backbone_name:
            return self.outer_names.to_torch(name)
        inner = self.layer_names.to_torch(rest)
        backbone = self.torch_backbone_name if architecture is None else self.torch_backbone_in(architecture)
        return f"{backbone}.{inner}" if backbone else inner

    def torch_backbone_in(self, architecture: str) -> str:
        """The attribute that holds the layers in this class of transformers; empty in the backbone's own class."""
        return "" if architecture == f"{self.class_prefix}Model" else self.torch_backbone_name

    def is_transposed(self, name: str, ndim: int) -> bool:
        """Whether this is a linear layer's matrix, which is [in, out] in Paddle and [out, in] in PyTorch."""
        is_table = any(word in name for word in self.table_names)
        return ndim == 2 and name.endswith(".weight") and not is_table

    def read_weights(self, stored: StoredWeights, config: PretrainedConfig) -> Iterator[NamedArray]:
        """The stored arrays in the model's names and shapes.

        This is called before the model is built, so a family may correct `config` by what the files hold.
        """
        return self.to_paddle_layout(stored.arrays(), stored.from_torch, config)

    def to_paddle_layout(
        self, arrays: Iterable[NamedArray], from_torch: bool, config: PretrainedConfig
    ) -> Iterator[NamedArray]:
        for stored_name, array in arrays:
            name = self.paddle_name(stored_name, from_torch=from_torch)
            is_embedding = name == LM_HEAD_WEIGHT and config.tie_word_embeddings
            if from_torch and self.is_transposed(name, array.ndim) and not is_embedding:
                array = array.T
            yield from self.split_weight(name, array, config)

    def split_weight(self, name: str, array: np.ndarray, config: PretrainedConfig) -> Iterator[NamedArray]:
        """The weights that one stored array holds."""
        yield name, array

    def to_torch_layout(self, weights: Mapping[str, Tensor], architecture: str) -> dict[str, ExportedWeight]:
        """The weights by their names in this class of transformers. `weights` has a tied one only once."""
        return {
            self.torch_name(name, architecture): ExportedWeight(tensor, self.is_transposed(name, tensor.ndim))
            for name, tensor in weights.items()
        }

    def is_optional(self, name: str) -> bool:
        """Whether files may lack this weight, which then stays as it was built."""
        return False

    def is_ignored(self, name: str) -> bool:
        """Whether this is something that files hold and that is no weight of the model."""
        return "rotary_emb" in name

    # Task heads

    def is_task_model(self, settings: Mapping[str, Any]) -> bool:
        """Whether the folder holds a backbone with any number of a task's heads, and not a language model."""
        endings = ("Classification", "ForQuestionAnswering", f"{self.class_prefix}Model")
        architectures = settings.get("architectures") or ()
        return bool(settings.get("task_head")) or any(str(name).endswith(endings) for name in architectures)

    def torch_head_layers(self, head_kind: str) -> list[str] | None:
        """What transformers calls the linear layers of its head of this kind; None if we know of no such head."""
        return None


def unsupported_feature(path: Path, feature: str) -> UserError:
    return UserError(f"{path} asks for {feature}, which this toolkit does not compute. Choose another model.")


def check_sizes(settings: Mapping[str, Any], keys: Iterable[str], path: Path) -> None:
    for key in keys:
        value = settings.get(key)
        if type(value) is not int or value < 1:
            raise UserError(f"{path}: {key} must be a positive integer, not {value!r}. Correct the file.")


def check_choices(settings: Mapping[str, Any], choices: Mapping[str, Collection[object]], path: Path) -> None:
    """Refuses a key that is set to none of its choices."""
    for key, allowed in choices.items():
        if key in settings and settings[key] not in allowed:
            raise unsupported_feature(path, f"{key}={settings[key]!r}")
