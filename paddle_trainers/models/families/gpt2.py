"""GPT-2: learned positions, LayerNorm, biases everywhere, and an MLP with no gate."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_trainers.errors import UserError
from paddle_trainers.models.decoder.family import DECODER_ACTIVATIONS, DecoderFamily, Settings
from paddle_trainers.models.decoder.gguf_form import GGUFForm, GGUFKeys, differs_in_llama_cpp
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.family import check_choices, check_sizes
from paddle_trainers.models.weight_names import NameTable

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig

# The usual name of each of its sizes, which the code outside this file asks for.
_USUAL_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}


class GPT2Family(DecoderFamily):
    model_type = "gpt2"
    class_prefix = "GPT2"
    architecture = "GPT2LMHeadModel"
    gguf = GGUFForm("gpt2", activation="gelu_tanh", has_biases=True)
    torch_backbone_name = "transformer"
    backbone_parts = ("wte", "wpe", "h", "ln_f")
    torch_heads = {"sequence": "score", "tagging": "classifier", "span": "qa_outputs"}
    layer_names = NameTable(
        {
            "embed_tokens": "wte",
            "embed_positions": "wpe",
            "layers.*.input_layernorm": "h.*.ln_1",
            "layers.*.self_attn.qkv_proj": "h.*.attn.c_attn",
            "layers.*.self_attn.o_proj": "h.*.attn.c_proj",
            "layers.*.post_attention_layernorm": "h.*.ln_2",
            "layers.*.mlp.up_proj": "h.*.mlp.c_fc",
            "layers.*.mlp.down_proj": "h.*.mlp.c_proj",
            "layers.*.self_attn": "h.*.attn",
            "layers": "h",
            "norm": "ln_f",
        }
    )
    defaults = {
        "vocab_size": 50257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "n_inner": None,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "resid_pdrop": 0.1,
        "initializer_range": 0.02,
        "tie_word_embeddings": True,
    }
    choices = {
        "activation_function": tuple(DECODER_ACTIVATIONS),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }

    def options(self, settings: Settings) -> DecoderOptions:
        width = settings["hidden_size"]
        num_heads = settings["num_attention_heads"]
        none_in_any_layer = (None,) * settings["num_hidden_layers"]
        return DecoderOptions(
            vocab_size=settings["vocab_size"],
            hidden_size=width,
            intermediate_size=settings["n_inner"] or 4 * width,
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_dim=width // num_heads,
            norm_epsilon=settings["layer_norm_epsilon"],
            windows=none_in_any_layer,
            ropes=none_in_any_layer,
            learned_positions=settings["max_position_embeddings"],
            layer_norm=True,
            attention_scale=None if settings["scale_attn_weights"] else 1.0,
            joined_qkv=True,
            qkv_bias=True,
            output_bias=True,
            activation=DECODER_ACTIVATIONS[settings["activation_function"]],
            gate=None,
            mlp_bias=True,
            embedding_dropout=settings["embd_pdrop"],
            attention_dropout=settings["attn_pdrop"],
            residual_dropout=settings["resid_pdrop"],
        )

    def read_settings(self, settings: dict[str, Any], path: Path) -> dict[str, Any]:
        settings = {**self.defaults, **settings}
        for own_name, usual_name in _USUAL_NAMES.items():
            settings[own_name] = settings.setdefault(usual_name, settings[own_name])
        check_sizes(settings, ("vocab_size", *_USUAL_NAMES), path)
        check_choices(settings, self.choices, path)
        if settings["n_embd"] % settings["n_head"]:
            raise UserError(f"{path}: n_embd does not divide into n_head heads. Correct them.")
        return settings

    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        return {**{key: getattr(config, key) for key in ("model_type", *self.defaults)}, "tie_word_embeddings": tied}

    def attention_dropout(self, config: PretrainedConfig) -> float:
        return config.attn_pdrop

    def is_transposed(self, name: str, ndim: int) -> bool:
        """Within the layers, transformers stores a matrix as Paddle does."""
        return super().is_transposed(name, ndim) and not name.startswith(f"{self.backbone_name}.")

    def is_ignored(self, name: str) -> bool:
        """Older files hold the causal mask."""
        return name.endswith(("self_attn.bias", "self_attn.masked_bias"))

    def gguf_keys(self, settings: Settings) -> GGUFKeys:
        if not settings["scale_attn_weights"]:
            raise differs_in_llama_cpp("scale_attn_weights=False")
        return {}


FAMILY = GPT2Family()
