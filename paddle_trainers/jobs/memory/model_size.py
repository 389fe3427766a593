"""The sizes of a model that decide its memory, from its config alone."""

import math
from dataclasses import dataclass
from pathlib import Path

from paddle_trainers.adapters.layer_names import modules_named
from paddle_trainers.adapters.sites import backbone_of
from paddle_trainers.checkpoint.loading import empty_model
from paddle_trainers.config.lora import LoraSettings
from paddle_trainers.framework import nn, paddle
from paddle_trainers.models.block import AttentionSpec, MLPSpec, StackSpec
from paddle_trainers.models.config import declared_dtype, read_model_config
from paddle_trainers.models.families import family_of, family_of_model
from paddle_trainers.models.frozen.store import bfloat16_weights, block_linears
from paddle_trainers.runners.choice import choose_path


@dataclass(frozen=True)
class BlockSize:
    """How many values a block keeps of each token, for the backward pass."""

    exact: int  # the inputs of norms and of attention
    rounded: int  # those that `bf16` halves on a CPU: the inputs of products and of the activation
    attention_output: int  # which is both
    width: int
    kv_width: int
    heads: int


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    linears: list[tuple[int, int]]  # the shapes of the matrices that can be quantized
    narrow_parameters: int  # how many stay in bfloat16 on a CPU while they are frozen
    lora_parameters: int  # how many LoRA trains, if it is on every linear layer
    vocabulary: int
    layers: int  # that one token passes
    block: BlockSize

    @classmethod
    def of(cls, folder: Path, lora: LoraSettings) -> "ModelSize | None":
        """Of the config in `folder`. None if the fast path, which knows the layers, does not describe that model."""
        if not family_of(read_model_config(folder)).is_supported:
            return None
        model = empty_model(folder)
        if not choose_path(model).fast:
            return None
        backbone = backbone_of(model)
        fast_path = family_of_model(backbone).fast_path(backbone.config)
        assert fast_path is not None, "the family has no fast path"
        spec = fast_path.describe_backbone(backbone)
        stack = spec.decoder or spec.encoder
        assert stack is not None, "the backbone has no stack"

        linears = [(layer.weight.shape[0], layer.weight.shape[1]) for layer in block_linears(model).values()]
        whole_layers = nn.LayerList(modules_named(model, lora.modules_to_save or (), required=False))
        return cls(
            parameters=_count(model.parameters()),
            linears=linears,
            narrow_parameters=_count(bfloat16_weights(model)) if declared_dtype(folder) == "bfloat16" else 0,
            lora_parameters=lora.lora_rank * sum(map(sum, linears)) + _count(whole_layers.parameters()),
            vocabulary=stack.embedding.tokens.shape[0],
            layers=len(stack.blocks),
            block=_block_size(stack),
        )


def _count(weights: list[paddle.Tensor]) -> int:
    """A tied weight counts once."""
    return sum({id(weight): math.prod(weight.shape) for weight in weights}.values())


def _block_size(stack: StackSpec) -> BlockSize:
    block = stack.blocks[0]
    width = block.mlp.output.out_features
    query_width = stack.num_heads * stack.head_dim
    kv_width = 2 * stack.num_kv_heads * stack.head_dim
    attentions = [attention for attention in (block.attention, block.cross_attention) if attention]
    sublayers: list[AttentionSpec | MLPSpec] = [*attentions, block.mlp]
    norms = sum(bool(each.norm) + bool(each.output_norm) for each in sublayers)
    qkv_copies = len(attentions) + bool(block.attention.q_norm)
    activation_input = sum(projection.out_features for projection in block.mlp.inputs)
    return BlockSize(
        exact=norms * width + qkv_copies * (query_width + kv_width),
        rounded=(len(attentions) + 1) * width + activation_input + block.mlp.output.in_features,
        attention_output=len(attentions) * query_width,
        width=width,
        kv_width=kv_width,
        heads=stack.num_heads,
    )
