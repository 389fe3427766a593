"""Each family's layers as options of the shared block."""  # MIGRATE: each part moves to its file in models/families/

from __future__ import annotations

from typing import TYPE_CHECKING

from paddle_trainers.models.block import (
    AttentionSpec,
    BackboneSpec,
    BlockSpec,
    EmbeddingSpec,
    FastPathSpec,
    LMHeadSpec,
    MLPSpec,
    NormSpec,
    RelativeBiasSpec,
    RotarySpec,
    SeedOrder,
    StackSpec,
    describe_layer_norm,
    describe_paddle_block,
    dropout_rate,
    projections,
    weight_projection,
)

if TYPE_CHECKING:
    from paddle.nn import Layer

# ---------------------------------------------------------------- Llama

_STOCK_ONLY_FLAGS = (
    "alibi",
    "use_long_sequence_strategies",
    "fuse_attention_qkv",
    "fuse_attention_ffn",
    "sequence_parallel",
)


def llama_fast_path() -> FastPathSpec:
    from paddlenlp.transformers.llama import modeling

    return FastPathSpec(
        backbone_class=modeling.LlamaModel,
        describe_backbone=_describe_llama,
        lm_class=modeling.LlamaForCausalLM,
        describe_lm_head=_describe_llama_head,
        layer_modules=(modeling,),
        unsupported_reason=_llama_unsupported_reason,
    )


def _llama_unsupported_reason(model: Layer) -> str | None:
    for flag in _STOCK_ONLY_FLAGS:
        if getattr(model.config, flag, False):
            return f"the model's config sets {flag}"
    if model.config.rope_scaling_type == "dynamic_ntk":
        return "the model's RoPE scaling depends on the batch's length"
    for path, layer in model.named_sublayers():
        if getattr(layer, "bias", None) is not None:
            return f"its layer {path} has a bias"
    return None


def _describe_llama(llama: Layer) -> BackboneSpec:
    config = llama.config
    epsilon = config.rms_norm_eps
    rotary = llama.layers[0].self_attn.rotary_emb
    decoder = StackSpec(
        embedding=EmbeddingSpec(llama.embed_tokens.weight),
        blocks=[_describe_llama_block(layer, epsilon) for layer in llama.layers],
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        causal=True,
        norm_first=True,
        rotary=RotarySpec(rotary.cos_cached, rotary.sin_cached),
        final_norm=NormSpec(llama.norm.weight, None, epsilon),
        seed_order=SeedOrder.NONE,
    )
    return BackboneSpec(decoder=decoder)


def _describe_llama_block(layer: Layer, epsilon: float) -> BlockSpec:
    attention = layer.self_attn
    mlp = layer.mlp
    *qkv, output = projections(attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
    gate, up, down = projections(mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    return BlockSpec(
        attention=AttentionSpec(NormSpec(layer.input_layernorm.weight, None, epsilon), qkv, output),
        mlp=MLPSpec(NormSpec(layer.post_attention_layernorm.weight, None, epsilon), [gate, up], down, "silu"),
    )


def _describe_llama_head(model: Layer) -> LMHeadSpec:
    return LMHeadSpec(weight_projection(model.lm_head.weight, transposed=model.lm_head.transpose_y))


# ---------------------------------------------------------------- BERT, RoBERTa and XLM-RoBERTa


def bert_fast_path() -> FastPathSpec:
    from paddle import nn
    from paddlenlp.transformers.bert import modeling

    from paddle_trainers.models.encoders import KeptPooler

    return FastPathSpec(
        backbone_class=modeling.BertModel,
        describe_backbone=_describe_bert,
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


def _describe_bert(bert: Layer) -> BackboneSpec:
    from paddle_trainers.models.encoders import ACTIVATIONS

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


# ---------------------------------------------------------------- T5

_T5_ACTIVATIONS = {"relu": "relu", "gated-gelu": "gelu_tanh", "gated-silu": "silu"}


def t5_fast_path() -> FastPathSpec:
    from paddle import nn
    from paddlenlp.transformers import activations
    from paddlenlp.transformers.t5 import modeling

    return FastPathSpec(
        backbone_class=modeling.T5Model,
        describe_backbone=_describe_t5,
        lm_class=modeling.T5ForConditionalGeneration,
        describe_lm_head=_describe_t5_head,
        layer_modules=(modeling, activations),
        layer_classes=(nn.Dropout,),
    )


def _describe_t5(t5: Layer) -> BackboneSpec:
    return BackboneSpec(encoder=_describe_t5_stack(t5.encoder), decoder=_describe_t5_stack(t5.decoder))


def _describe_t5_stack(stack: Layer) -> StackSpec:
    first_attention = stack.block[0].layer[0].SelfAttention
    activation = _T5_ACTIVATIONS[stack.config.feed_forward_proj]
    return StackSpec(
        embedding=EmbeddingSpec(stack.embed_tokens.weight, dropout=dropout_rate(stack.dropout)),
        blocks=[_describe_t5_block(block, activation) for block in stack.block],
        num_heads=first_attention.n_heads,
        num_kv_heads=first_attention.n_heads,
        head_dim=first_attention.key_value_proj_dim,
        causal=stack.is_decoder,
        norm_first=True,
        attention_scale=1.0,
        relative_bias=RelativeBiasSpec(first_attention.relative_attention_bias.weight),
        final_norm=_describe_t5_norm(stack.final_layer_norm),
        final_dropout=dropout_rate(stack.dropout),
    )


def _describe_t5_block(block: Layer, activation: str) -> BlockSpec:
    sublayers = list(block.layer)
    attention = _describe_t5_attention(sublayers[0], sublayers[0].SelfAttention)
    cross_attention = _describe_t5_attention(sublayers[1], sublayers[1].EncDecAttention) if block.is_decoder else None
    return BlockSpec(attention, _describe_t5_mlp(sublayers[-1], activation), cross_attention)


def _describe_t5_attention(sublayer: Layer, attention: Layer) -> AttentionSpec:
    *qkv, output = projections(attention.q, attention.k, attention.v, attention.o)
    return AttentionSpec(
        norm=_describe_t5_norm(sublayer.layer_norm),
        qkv=qkv,
        output=output,
        weights_dropout=attention.dropout if attention.training else 0.0,
        output_dropout=dropout_rate(sublayer.dropout),
    )


def _describe_t5_mlp(sublayer: Layer, activation: str) -> MLPSpec:
    dense = sublayer.DenseReluDense
    input_layers = [dense.wi] if hasattr(dense, "wi") else [dense.wi_0, dense.wi_1]
    *inputs, output = projections(*input_layers, dense.wo)
    return MLPSpec(
        norm=_describe_t5_norm(sublayer.layer_norm),
        inputs=inputs,
        output=output,
        activation=activation,
        activation_dropout=dropout_rate(dense.dropout),
        output_dropout=dropout_rate(sublayer.dropout),
    )


def _describe_t5_norm(norm: Layer) -> NormSpec:
    return NormSpec(norm.weight, None, norm.variance_epsilon)


def _describe_t5_head(model: Layer) -> LMHeadSpec:
    if model.config.tie_word_embeddings:
        tied = weight_projection(model.t5.shared.weight, transposed=True)
        return LMHeadSpec(tied, input_scale=model.config.d_model**-0.5)
    (projection,) = projections(model.lm_head)
    return LMHeadSpec(projection)


# ---------------------------------------------------------------- BART


def bart_fast_path() -> FastPathSpec:
    from paddle import nn
    from paddlenlp.transformers.bart import modeling

    return FastPathSpec(
        backbone_class=modeling.BartModel,
        describe_backbone=_describe_bart,
        lm_class=modeling.BartForConditionalGeneration,
        describe_lm_head=_describe_bart_head,
        layer_modules=(modeling,),
        layer_classes=(
            nn.Dropout,
            nn.LayerNorm,
            nn.MultiHeadAttention,
            nn.TransformerDecoder,
            nn.TransformerDecoderLayer,
            nn.TransformerEncoder,
            nn.TransformerEncoderLayer,
        ),
        unsupported_reason=_bart_unsupported_reason,
    )


def _bart_unsupported_reason(model: Layer) -> str | None:
    activation = model.config.activation_function
    return None if activation in ("gelu", "relu") else f"its activation is {activation}"


def _describe_bart(bart: Layer) -> BackboneSpec:
    return BackboneSpec(
        encoder=_describe_bart_stack(bart.encoder, "encoder"),
        decoder=_describe_bart_stack(bart.decoder, "decoder"),
    )


def _describe_bart_stack(stack: Layer, side: str) -> StackSpec:
    """`side` is "encoder" or "decoder", with which the names of the stack's layers begin."""
    layers = getattr(stack, side).layers
    positions = getattr(stack, f"{side}_embed_positions")
    first_attention = layers[0].self_attn
    activation = stack.config.activation_function
    return StackSpec(
        embedding=EmbeddingSpec(
            tokens=stack.embed_tokens.weight,
            scale=stack.embed_scale,
            positions=positions.weight,
            position_offset=positions.offset,
            norm=describe_layer_norm(getattr(stack, f"{side}_layernorm_embedding")),
            dropout=dropout_rate(getattr(stack, f"{side}_dropout")),
        ),
        blocks=[describe_paddle_block(layer, activation) for layer in layers],
        num_heads=first_attention.num_heads,
        num_kv_heads=first_attention.num_heads,
        head_dim=first_attention.head_dim,
        causal=side == "decoder",
        norm_first=False,
    )


def _describe_bart_head(model: Layer) -> LMHeadSpec:
    return LMHeadSpec(weight_projection(model.lm_head_weight, transposed=True, bias=model.final_logits_bias[0]))


FAST_PATHS = {
    "llama": llama_fast_path,
    "bert": bert_fast_path,
    "roberta": bert_fast_path,
    "xlm-roberta": bert_fast_path,
    "t5": t5_fast_path,
    "bart": bart_fast_path,
}
