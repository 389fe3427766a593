"""The sizes of a model that decide its memory, from its config alone."""

from dataclasses import dataclass
from pathlib import Path

from paddle_trainers.adapters.sites import backbone_of
from paddle_trainers.checkpoint.loading import empty_model
from paddle_trainers.framework import nn, paddle
from paddle_trainers.jobs.memory.adapter_size import AdapterSize, adapter_size
from paddle_trainers.jobs.model import run_quantization
from paddle_trainers.models.block import AttentionSpec, MLPSpec, StackSpec
from paddle_trainers.models.config import declared_dtype, read_model_config, stored_quantization
from paddle_trainers.models.families import family_of, family_of_model
from paddle_trainers.models.frozen.store import bfloat16_weights, block_linears, mark_quantized
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.tensors import weight_count
from paddle_trainers.runners.choice import choose_path
from paddle_trainers.runners.task_model import as_task_model
from paddle_trainers.trainers.arguments import FinetuneArguments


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
    adapters: AdapterSize  # what is trained in their place then
    vocabulary: int
    layers: int  # that one token passes
    block: BlockSize

    @classmethod
    @paddle.utils.unique_name.guard()  # PaddleNLP's checkpoints know the next model's weights by their numbers
    def of(cls, folder: Path, args: FinetuneArguments, head: HeadSpec | None) -> "ModelSize | None":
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
        parameters = weight_count(model.parameters())
        narrow_parameters = weight_count(bfloat16_weights(model)) if declared_dtype(folder) == "bfloat16" else 0
        return cls(
            parameters=parameters,
            linears=linears,
            narrow_parameters=narrow_parameters,
            adapters=adapter_size(_as_loaded(model, folder, args, head), args),
            vocabulary=stack.embedding.tokens.shape[0],
            layers=len(stack.blocks),
            block=_block_size(stack),
        )


def _as_loaded(model: nn.Layer, folder: Path, args: FinetuneArguments, head: HeadSpec | None) -> nn.Layer:
    """Gives the empty model the layers that LoRA's names will find in the real one."""
    quantization = run_quantization(args)
    if quantization and not stored_quantization(folder):  # or else only the files know which layers are quantized
        mark_quantized(model, quantization)
    if head is None:
        return model
    task_model = as_task_model(model, keep_lm_head=head.kind == "yes_no")
    if args.modules_to_save:  # which alone can name a head. This one has memory.
        task_model.set_head(head, task_model.active_head)
    return task_model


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
