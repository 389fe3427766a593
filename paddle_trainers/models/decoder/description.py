"""A `DecoderModel` in the terms of the fast path."""

from paddle_trainers.models.block import (
    AttentionSpec,
    BackboneSpec,
    BlockSpec,
    FastPathSpec,
    LMHeadSpec,
    MLPSpec,
    NormSpec,
    SeedOrder,
    StackSpec,
    describe_embedding,
    head_projection,
    projections,
)
from paddle_trainers.models.decoder import layers, model


def _describe_backbone(backbone: model.DecoderModel) -> BackboneSpec:
    options = backbone.options
    embedding = describe_embedding(backbone.embed_tokens)
    embedding.scale = options.embedding_scale
    embedding.dropout = options.embedding_dropout if backbone.training else 0.0
    if backbone.embed_positions is not None:
        embedding.positions = backbone.embed_positions.weight
    has_dropout = options.embedding_dropout or options.attention_dropout or options.residual_dropout
    decoder = StackSpec(
        embedding=embedding,
        blocks=[_describe_block(layer) for layer in backbone.layers],
        num_heads=options.num_heads,
        num_kv_heads=options.num_kv_heads,
        head_dim=options.head_dim,
        causal=True,
        norm_first=True,
        attention_scale=options.attention_scale,
        attention_cap=options.attention_cap,
        residual_scale=options.residual_scale,
        final_norm=_describe_norm(backbone.norm),
        seed_order=SeedOrder.BLOCKS_FIRST if has_dropout else SeedOrder.NONE,
    )
    return BackboneSpec(decoder=decoder)


def _describe_block(layer: layers.DecoderLayer) -> BlockSpec:
    attention = layer.self_attn
    options = attention.options
    residual_dropout = options.residual_dropout if layer.training else 0.0
    *qkv, output = projections(*attention.input_layers(), attention.o_proj)
    *mlp_inputs, down = projections(*layer.mlp.input_layers(), layer.mlp.down_proj)
    return BlockSpec(
        AttentionSpec(
            norm=_describe_norm(layer.input_layernorm),
            qkv=qkv,
            output=output,
            weights_dropout=options.attention_dropout if layer.training else 0.0,
            output_dropout=residual_dropout,
            output_norm=_describe_norm(attention.output_norm),
            q_norm=_describe_norm(attention.q_norm) if options.qk_norm else None,
            k_norm=_describe_norm(attention.k_norm) if options.qk_norm else None,
            rotary=attention.rope,
            window=attention.window,
        ),
        MLPSpec(
            norm=_describe_norm(layer.post_attention_layernorm),
            inputs=mlp_inputs,
            output=down,
            activation=options.activation,
            output_dropout=residual_dropout,
            output_norm=_describe_norm(layer.mlp.output_norm),
        ),
    )


def _describe_norm(norm: layers.Norm | None) -> NormSpec | None:
    return None if norm is None else NormSpec(norm.weight, norm.bias, norm.epsilon, norm.offset)


def _describe_head(language_model: model.DecoderForCausalLM) -> LMHeadSpec:
    options = language_model.base_model.options
    return LMHeadSpec(head_projection(language_model.lm_head), options.logit_scale, options.logit_cap)


FAST_PATH = FastPathSpec(
    backbone_class=model.DecoderModel,
    describe_backbone=_describe_backbone,
    lm_class=model.DecoderForCausalLM,
    describe_lm_head=_describe_head,
    layer_modules=(model, layers),
)
