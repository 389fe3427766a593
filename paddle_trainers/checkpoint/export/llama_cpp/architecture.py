"""A model's sizes and options in GGUF's keys, from its config and its family's `GGUFForm`."""

from typing import Any

import numpy as np

from paddle_trainers.checkpoint.export.source import ExportSource
from paddle_trainers.errors import UserError
from paddle_trainers.models.decoder.family import DecoderFamily
from paddle_trainers.models.decoder.gguf_form import GGUFKeys, differs_in_llama_cpp
from paddle_trainers.models.families import supported_families
from paddle_trainers.models.rope import ORIGINAL_LENGTH, make_rope

# llama.cpp's YaRN has these values, whatever the file says.
_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale_all_dim": None}


def gguf_model_types() -> list[str]:
    families = supported_families().items()
    return [name for name, family in families if isinstance(family, DecoderFamily) and family.gguf_form]


class Architecture:
    """Refuses a model that llama.cpp would compute differently.

    `keys` lack the architecture's name at their start. `tables` are tensors that follow from the config. `limits` tell
    the user where llama.cpp stops being exact.
    """

    def __init__(self, source: ExportSource) -> None:
        family = source.family
        if not (isinstance(family, DecoderFamily) and family.gguf_form):
            raise UserError(
                f"A {family.model_type!r} model cannot be written as GGUF; those of type "
                f"{', '.join(gguf_model_types())} can. Export it in the format transformers instead."
            )
        if source.is_task_model:
            raise UserError(
                f"{source.folder} holds a task's head, and only a language model can be written as GGUF. Export it in "
                "the format transformers instead."
            )
        family.check_exportable(source.config)
        self._family = family
        self._settings = source.config
        self.form = family.gguf_form
        self.options = family.options(source.config)
        self.tables: dict[str, np.ndarray] = {}
        self.limits: list[str] = []
        self.keys: GGUFKeys = {**self._sizes(), **family.gguf_keys(source.config)}
        self._check_block()
        self._add_windows()
        self._add_rope()

    @property
    def reorders_heads(self) -> bool:
        """Whether llama.cpp's RoPE pairs neighbours where the model pairs a number from each half of a head."""
        return self.form.pairs_neighbours and any(rope and not rope.interleaved for rope in self.options.ropes)

    def _sizes(self) -> GGUFKeys:
        options = self.options
        epsilon = "layer_norm_epsilon" if options.layer_norm else "layer_norm_rms_epsilon"
        return {
            "context_length": self._settings["max_position_embeddings"],
            "block_count": options.num_layers,
            "embedding_length": options.hidden_size,
            "feed_forward_length": options.intermediate_size,
            "attention.head_count": options.num_heads,
            "attention.head_count_kv": options.num_kv_heads,
            "attention.key_length": options.head_dim,
            "attention.value_length": options.head_dim,
            f"attention.{epsilon}": float(options.norm_epsilon),
        }

    def _check_block(self) -> None:
        options = self.options
        if options.activation != self.form.activation:
            raise differs_in_llama_cpp(f"the activation {options.activation}")
        if (options.qkv_bias or options.output_bias or options.mlp_bias) and not self.form.has_biases:
            raise differs_in_llama_cpp("biases in its linear layers")
        if options.num_heads * options.head_dim != options.hidden_size and not self.form.has_own_head_dim:
            raise differs_in_llama_cpp(f"head_dim={options.head_dim}")
        self.check_head(is_tied=self._settings["tie_word_embeddings"])

    def check_head(self, *, is_tied: bool) -> None:
        """A run may have untied what its base model's config ties."""
        if self.form.head == "tied" and not is_tied:
            raise differs_in_llama_cpp("a head that is not tied to its embedding")

    def _add_windows(self) -> None:
        period = self.form.window_period
        windows = [window for window in self.options.windows if window]
        if period is None:
            if windows:
                self._end_context(min(windows), "llama.cpp has no sliding window for this model")
            return
        layers = range(self.options.num_layers)
        if any(self._family.slides(self._settings, layer) != ((layer + 1) % period != 0) for layer in layers):
            raise differs_in_llama_cpp(f"sliding windows in other layers than {period - 1} of every {period}")
        self.keys["attention.sliding_window"] = min(windows, default=self._settings["max_position_embeddings"])

    def _end_context(self, length: int, reason: str) -> None:
        """For a model that llama.cpp computes rightly up to this length."""
        if length < int(self.keys["context_length"]):
            self.keys["context_length"] = length
            self.limits.append(f"The GGUF file's context length is {length:,} tokens, since {reason}.")

    def _add_rope(self) -> None:
        rope = next((rope for rope in self.options.ropes if rope), None)
        if rope is None:
            return
        theta = float(self._settings["rope_theta"])
        width = 2 * len(rope.frequencies)
        self.keys |= {"rope.freq_base": theta, "rope.dimension_count": width}
        scaling = self._family.rope_scaling(self._settings)
        kind = scaling.get("rope_type")
        if kind in (None, "dynamic"):  # which changes nothing within the context
            return
        if kind not in self.form.rope_scalings:
            raise differs_in_llama_cpp(f"RoPE scaling of type {kind!r}")
        if kind == "linear":
            self.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(scaling["factor"])}
        elif kind == "llama3":
            self.tables["rope_freqs.weight"] = make_rope(theta, width).frequencies / rope.frequencies
        elif kind == "yarn":
            self._add_yarn(scaling)
        else:
            self._add_longrope(scaling, rope.magnitude)

    def _add_yarn(self, scaling: dict[str, Any]) -> None:
        for key, fixed in _FIXED_YARN.items():
            if scaling.get(key) not in (None, fixed):
                raise differs_in_llama_cpp(f"YaRN with {key}={scaling[key]!r}")
        length = self._settings["max_position_embeddings"]
        original_length = scaling.get(ORIGINAL_LENGTH, length)
        self.keys["rope.scaling.type"] = "yarn"
        self.keys["rope.scaling.factor"] = float(scaling.get("factor") or length / original_length)
        self.keys["rope.scaling.original_context_length"] = original_length

    def _add_longrope(self, scaling: dict[str, Any], magnitude: float) -> None:
        self.tables["rope_factors_short.weight"] = np.array(scaling["short_factor"])
        self.tables["rope_factors_long.weight"] = np.array(scaling["long_factor"])
        self.keys["rope.scaling.attn_factor"] = float(magnitude)
        self.keys["rope.scaling.original_context_length"] = scaling[ORIGINAL_LENGTH]
        reason = "with a longer one llama.cpp gives even a short text the positions of a long one"
        self._end_context(scaling[ORIGINAL_LENGTH], reason)
