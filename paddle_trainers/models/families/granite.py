"""Granite, dense: a Llama with factors on its embedding, scores, sublayers and logits."""

from dataclasses import replace

from paddle_trainers.models.decoder.family import DecoderFamily, Settings
from paddle_trainers.models.decoder.gguf_form import GGUFForm, GGUFKeys
from paddle_trainers.models.decoder.options import DecoderOptions


class GraniteFamily(DecoderFamily):
    model_type = "granite"
    class_prefix = "Granite"
    gguf = GGUFForm("granite", pairs_neighbours=True, has_biases=True)
    torch_heads = {}
    defaults = {
        **DecoderFamily.defaults,
        "attention_bias": False,
        "mlp_bias": False,
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }

    def options(self, settings: Settings) -> DecoderOptions:
        return replace(
            super().options(settings),
            embedding_scale=settings["embedding_multiplier"],
            residual_scale=settings["residual_multiplier"],
            attention_scale=settings["attention_multiplier"],
            qkv_bias=bool(settings["attention_bias"]),
            output_bias=bool(settings["attention_bias"]),
            mlp_bias=bool(settings["mlp_bias"]),
            logit_scale=1 / settings["logits_scaling"],
        )

    def gguf_keys(self, settings: Settings) -> GGUFKeys:
        return {
            "embedding_scale": float(settings["embedding_multiplier"]),
            "attention.scale": float(settings["attention_multiplier"]),
            "residual_scale": float(settings["residual_multiplier"]),
            "logit_scale": float(settings["logits_scaling"]),
        }


FAMILY = GraniteFamily()
