"""BERT, and the models that are stored as one, such as MiniLM."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_trainers.errors import UserError
from paddle_trainers.models.block import (
    AttentionSpec,
    BackboneSpec,
    BlockSpec,
    EmbeddingSpec,
    FastPathSpec,
    MLPSpec,
    NormSpec,
    SeedOrder,
    StackSpec,
    projections,
)
from paddle_trainers.models.family import ACTIVATIONS, ModelFamily, ModelKind, SublayerEnds, check_sizes
from paddle_trainers.models.weight_names import NameTable

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel

_SIZE_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# Whatever else decides what the model computes, with the defaults of transformers.
_DEFAULTS: dict[str, object] = {
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "classifier_dropout": None,
    "pad_token_id": None,
}
_CHOICES = {
    "position_embedding_type": ("absolute",),
    "hidden_act": tuple(ACTIVATIONS),
    "pool_act": ("tanh",),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
    "fuse": (False,),
}


class BertFamily(ModelFamily):
    model_type = "bert"
    kind = ModelKind.ENCODER
    class_prefix = "Bert"
    default_pad_id = 0

    backbone_name = "bert"
    torch_backbone_name = "bert"
    backbone_aliases = ("roberta", "model", "transformer")
    backbone_parts = ("embeddings", "encoder", "pooler")
    layer_names = NameTable(
        {
            "embeddings.layer_norm": "embeddings.LayerNorm",
            "encoder.layers.*.self_attn.q_proj": "encoder.layer.*.attention.self.query",
            "encoder.layers.*.self_attn.k_proj": "encoder.layer.*.attention.self.key",
            "encoder.layers.*.self_attn.v_proj": "encoder.layer.*.attention.self.value",
            "encoder.layers.*.self_attn.out_proj": "encoder.layer.*.attention.output.dense",
            "encoder.layers.*.norm1": "encoder.layer.*.attention.output.LayerNorm",
            "encoder.layers.*.linear1": "encoder.layer.*.intermediate.dense",
            "encoder.layers.*.linear2": "encoder.layer.*.output.dense",
            "encoder.layers.*.norm2": "encoder.layer.*.output.LayerNorm",
        }
    )
    builds_lazily = False  # An encoder is small, and a pooler that its files lack must stay as it was built.

    def read_settings(self, settings: dict[str, Any], path: Path) -> dict[str, Any]:
        _check(settings, path)
        return settings

    def config_class(self) -> type[PretrainedConfig]:
        return self.model_class().config_class

    def paddle_config(
        self, settings: Mapping[str, Any], folder: Path, overrides: Mapping[str, Any]
    ) -> PretrainedConfig:
        settings = {**settings, **overrides}
        _check(settings, folder / "config.json")
        values = {key: settings[key] for key in _SIZE_KEYS}
        for key, default in {**_DEFAULTS, "pad_token_id": self.default_pad_id}.items():
            values[key] = default if settings.get(key) is None else settings[key]
        return self.config_class()(**values, dtype=settings["dtype"])

    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        return {key: getattr(config, key) for key in ("model_type", *_SIZE_KEYS, *_DEFAULTS)}

    def context_length(self, settings: Mapping[str, Any]) -> int | None:
        return super().context_length({**_DEFAULTS, **settings})

    def attention_dropout(self, config: PretrainedConfig) -> float:
        return config.attention_probs_dropout_prob

    def model_class(self) -> type[PretrainedModel]:
        from paddlenlp.transformers import BertModel

        return BertModel

    def build(self, config: PretrainedConfig) -> PretrainedModel:
        from paddle_trainers.models.encoders import build_encoder

        return build_encoder(config)

    def fast_path(self, config: PretrainedConfig | None = None) -> FastPathSpec | None:
        from paddle import nn
        from paddlenlp.transformers.bert import modeling

        from paddle_trainers.models.encoders import KeptPooler

        return FastPathSpec(
            backbone_class=modeling.BertModel,
            describe_backbone=_describe_backbone,
            layer_modules=(modeling,),
            layer_classes=(
                KeptPooler,
                nn.Dropout,
                nn.Layer,
                nn.LayerNorm,
                nn.MultiHeadAttention,
                nn.TransformerEncoder,
                nn.TransformerEncoderLayer,
            ),
        )

    def sublayer_ends(self, backbone: Layer) -> list[tuple[SublayerEnds, SublayerEnds]]:
        return [
            (
                SublayerEnds(layer.self_attn, layer.dropout1, layer.norm1),
                SublayerEnds(layer.norm1, layer.dropout2, layer.norm2),
            )
            for layer in backbone.encoder.layers
        ]

    def paddle_name(self, stored_name: str, *, from_torch: bool = True) -> str:
        """The first BERT files have TensorFlow's names for the weights of a norm."""
        name = stored_name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        return super().paddle_name(name, from_torch=from_torch)

    def is_optional(self, name: str) -> bool:
        return name.startswith(f"{self.backbone_name}.pooler.")

    def is_task_model(self, settings: Mapping[str, Any]) -> bool:
        return True

    def torch_head_layers(self, head_kind: str) -> list[str] | None:
        if head_kind == "span":
            return ["qa_outputs"]
        if head_kind == "tagging":
            return ["classifier"]
        return ["bert.pooler.dense", "classifier"]


def _check(settings: Mapping[str, Any], path: Path) -> None:
    check_sizes(settings, _SIZE_KEYS, path)
    if settings["hidden_size"] % settings["num_attention_heads"]:
        raise UserError(f"{path}: num_attention_heads does not divide hidden_size. Correct the file.")
    for key, allowed in _CHOICES.items():
        if settings.get(key) not in (None, *allowed):
            raise UserError(f"{path} asks for {key}={settings[key]!r}, which is not offered. Choose another model.")


def _describe_backbone(bert: Layer) -> BackboneSpec:
    config = bert.config
    epsilon = config.layer_norm_eps
    activation = ACTIVATIONS[config.hidden_act]
    hidden_dropout = config.hidden_dropout_prob if bert.training else 0.0
    attention_dropout = config.attention_probs_dropout_prob if bert.training else 0.0

    def describe_norm(norm: Layer) -> NormSpec:
        return NormSpec(norm.weight, norm.bias, epsilon)

    def describe_block(layer: Layer) -> BlockSpec:
        attention = layer.self_attn
        *qkv, output = projections(attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj)
        up, down = projections(layer.linear1, layer.linear2)
        return BlockSpec(
            attention=AttentionSpec(describe_norm(layer.norm1), qkv, output, attention_dropout, hidden_dropout),
            mlp=MLPSpec(describe_norm(layer.norm2), [up], down, activation, output_dropout=hidden_dropout),
        )

    tables = bert.embeddings
    encoder = StackSpec(
        embedding=EmbeddingSpec(
            tokens=tables.word_embeddings.weight,
            token_types=tables.token_type_embeddings.weight,
            positions=tables.position_embeddings.weight,
            norm=describe_norm(tables.layer_norm),
            dropout=hidden_dropout,
        ),
        blocks=[describe_block(layer) for layer in bert.encoder.layers],
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        causal=False,
        norm_first=False,
        seed_order=SeedOrder.EMBEDDING_FIRST,
    )
    return BackboneSpec(encoder=encoder)


FAMILY = BertFamily()
