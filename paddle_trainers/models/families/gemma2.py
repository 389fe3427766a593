"""Gemma 2: norms on both sides of each sublayer, capped scores and logits, and a window in every other layer."""

from dataclasses import replace

from paddle_trainers.models.decoder.family import DECODER_ACTIVATIONS, DecoderFamily, Settings, layer_type_slides
from paddle_trainers.models.decoder.gguf_form import GGUFForm, GGUFKeys, differs_in_llama_cpp
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.weight_names import NameTable

_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


class Gemma2Family(DecoderFamily):
    model_type = "gemma2"
    class_prefix = "Gemma2"
    gguf = GGUFForm("gemma2", activation="gelu_tanh", window_period=2, head="tied")
    torch_heads = {"sequence": "score", "tagging": "score"}
    layer_names = NameTable(
        {
            "layers.*.self_attn.output_norm": "layers.*.post_attention_layernorm",
            "layers.*.post_attention_layernorm": "layers.*.pre_feedforward_layernorm",
            "layers.*.mlp.output_norm": "layers.*.post_feedforward_layernorm",
        }
    )
    defaults = {
        **DecoderFamily.defaults,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "hidden_act": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": None,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    choices = {**DecoderFamily.choices, "hidden_activation": tuple(DECODER_ACTIVATIONS)}

    def options(self, settings: Settings) -> DecoderOptions:
        return replace(
            super().options(settings),
            embedding_scale=settings["hidden_size"] ** 0.5,
            norm_offset=1.0,
            output_norms=True,
            attention_scale=settings["query_pre_attn_scalar"] ** -0.5,
            attention_cap=settings["attn_logit_softcapping"],
            qkv_bias=bool(settings["attention_bias"]),
            output_bias=bool(settings["attention_bias"]),
            activation=DECODER_ACTIVATIONS[settings["hidden_activation"]],
            logit_cap=settings["final_logit_softcapping"],
        )

    def slides(self, settings: Settings, layer: int) -> bool:
        return layer_type_slides(settings, layer, otherwise=layer % 2 == 0)

    def gguf_keys(self, settings: Settings) -> GGUFKeys:
        check_gguf_query_scale(settings, largest_layer_count=46)
        for key in _CAPS:
            if not settings[key]:
                raise differs_in_llama_cpp(f"no {key}")
        return {key: float(settings[key]) for key in _CAPS}


def check_gguf_query_scale(settings: Settings, largest_layer_count: int) -> None:
    """llama.cpp has no key for it. It knows the family's largest model, which scales otherwise, by its layers."""
    is_largest = settings["num_hidden_layers"] == largest_layer_count
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if is_largest else settings["head_dim"]
    if settings["query_pre_attn_scalar"] != scalar:
        raise differs_in_llama_cpp(f"query_pre_attn_scalar={settings['query_pre_attn_scalar']}")


FAMILY = Gemma2Family()
