"""OLMo 2: the norms follow the sublayers, and the queries and the keys each have one over all their heads."""

from dataclasses import replace

from paddle_trainers.models.decoder.family import DecoderFamily, Settings
from paddle_trainers.models.decoder.gguf_form import GGUFForm
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.weight_names import NameTable


class Olmo2Family(DecoderFamily):
    model_type = "olmo2"
    class_prefix = "Olmo2"
    gguf = GGUFForm("olmo2", has_own_head_dim=False, head="own")
    torch_heads = {"sequence": "score"}
    layer_names = NameTable(
        {
            "layers.*.self_attn.output_norm": "layers.*.post_attention_layernorm",
            "layers.*.mlp.output_norm": "layers.*.post_feedforward_layernorm",
        }
    )
    defaults = {**DecoderFamily.defaults, "rms_norm_eps": 1e-5, "attention_bias": False}

    def options(self, settings: Settings) -> DecoderOptions:
        return replace(
            super().options(settings),
            input_norms=False,
            output_norms=True,
            qk_norm="all heads",
            qkv_bias=bool(settings["attention_bias"]),
            output_bias=bool(settings["attention_bias"]),
        )


FAMILY = Olmo2Family()
