"""ERNIE 4.5, dense: a Llama whose RoPE pairs neighbours."""

from dataclasses import replace

from paddle_trainers.models.decoder.family import DecoderFamily, Settings
from paddle_trainers.models.decoder.gguf_form import GGUFForm
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.rope import Rope


class Ernie45Family(DecoderFamily):
    model_type = "ernie4_5"
    class_prefix = "Ernie4_5"
    gguf = GGUFForm("ernie4_5", pairs_neighbours=True)
    torch_heads = {}
    defaults = {
        **DecoderFamily.defaults,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
        "use_bias": False,
    }

    def options(self, settings: Settings) -> DecoderOptions:
        bias = bool(settings["use_bias"])
        return replace(super().options(settings), qkv_bias=bias, output_bias=bias, mlp_bias=bias)

    def ropes(self, settings: Settings) -> list[Rope | None]:
        rope = super().ropes(settings)[0]
        assert rope is not None
        return [replace(rope, interleaved=True)] * settings["num_hidden_layers"]


FAMILY = Ernie45Family()
