"""How a frozen model's linear layers are quantized, and the config keys that say so."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_trainers.config.checks import one_of, require
from paddle_trainers.config.keys import Settings, key
from paddle_trainers.errors import UserError

NF4 = "nf4"
INT8 = "weight_only_int8"
UNQUANTIZED = "none"  # whatever a folder records or holds
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_NF4_KEYS = ("weight_blocksize", "weight_double_quant", "weight_double_quant_block_size")

_known_algorithm = one_of((NF4, INT8), "No other is offered.")


def _valid_block_size(name: str, size: object) -> None:
    require(name, size, type(size) is int and size in _BLOCK_SIZES, "a power of two from 32 to 4096, as an int")


@dataclass(frozen=True)
class Quantization:
    """How frozen weights are held. `algorithm` is "nf4" or "weight_only_int8"; the other fields are NF4's.

    Each run of `block_size` weights has a scale. With `double_quant` those scales are themselves kept in 8 bits, with
    one float32 for each `double_quant_block_size` of them.
    """

    algorithm: str
    block_size: int = 64
    double_quant: bool = False
    double_quant_block_size: int = 256

    def __post_init__(self) -> None:
        _known_algorithm("The quantization", self.algorithm)
        _valid_block_size("block_size", self.block_size)
        _valid_block_size("double_quant_block_size", self.double_quant_block_size)
        require("double_quant", self.double_quant, isinstance(self.double_quant, bool), "True or False")
        if not self.double_quant and self.double_quant_block_size != Quantization.double_quant_block_size:
            raise UserError("double_quant_block_size is set, but double_quant is not. Set that to True, or remove it.")
        if self.algorithm != NF4 and (self.double_quant or self.block_size != Quantization.block_size):
            raise UserError(f"{self.algorithm} has one scale for each output, and no blocks. Remove their settings.")

    def __str__(self) -> str:
        if self.algorithm != NF4:
            return self.algorithm
        scales = f", with 8-bit scales in blocks of {self.double_quant_block_size}" if self.double_quant else ""
        return f"nf4 in blocks of {self.block_size}{scales}"

    def stored_bytes(self, in_features: int, out_features: int) -> int:
        """Of one matrix, with its scales."""
        count = in_features * out_features
        if self.algorithm == INT8:
            return count + 4 * out_features
        scale_bytes = 1 + 4 / self.double_quant_block_size if self.double_quant else 4
        return round(count / 2 + count / self.block_size * scale_bytes)

    @classmethod
    def of_run(cls, settings: Mapping[str, Any], folder: Path) -> "Quantization | None":
        """What a run's folder records of its base model, under `quantization`."""
        recorded = settings.get("quantization")
        try:
            return None if recorded is None else cls(**recorded)
        except TypeError as error:
            raise UserError(f"{folder} records the quantization {recorded!r}, which is not known. Upgrade.") from error

    @classmethod
    def of_model(cls, settings: Mapping[str, Any], path: Path) -> "Quantization | None":
        """How the weights beside this config.json are stored. Of quantized ones, only bitsandbytes' NF4 are read."""
        stored = settings.get("quantization_config") or {}
        method = stored.get("quant_method") or stored.get("weight_quantize_algo")
        if method == "bitsandbytes":
            kind = stored.get("bnb_4bit_quant_type", "fp4") if stored.get("load_in_4bit") else "int8"
            if kind == NF4:
                return cls(NF4, double_quant=bool(stored.get("bnb_4bit_use_double_quant")))
            method = f"bitsandbytes' {kind}"
        if method:
            raise UserError(
                f"{path} asks for quantized weights (quantization_config: {method}), and of those only bitsandbytes' "
                "nf4 are read. Use the unquantized model, with weight_quantize_algo."
            )
        return None


@dataclass
class QuantizationSettings(Settings):
    """The keys of PaddleNLP. Those that start with qlora_ are PaddleFormers' names."""

    weight_quantize_algo: str | None = key(
        None,
        "Hold the frozen linear layers in 4 or 8 bits: nf4, weight_only_int8 or none. "
        "By default as the model was trained or stored.",
        check=one_of((NF4, INT8, UNQUANTIZED), "No other is offered."),
    )
    weight_blocksize: int = key(
        64, "With nf4, how many weights share a scale.", check=_valid_block_size, aliases=("qlora_weight_blocksize",)
    )
    weight_double_quant: bool = key(
        False, "With nf4, hold the scales in 8 bits.", aliases=("qlora_weight_double_quant",)
    )
    weight_double_quant_block_size: int = key(
        256,
        "How many of those scales share a scale.",
        check=_valid_block_size,
        needs="weight_double_quant",
        aliases=("qlora_weight_double_quant_block_size",),
    )
    qlora_weight_blocksize: int | None = key(None, "Another name for weight_blocksize.")
    qlora_weight_double_quant: bool = key(False, "Another name for weight_double_quant.")
    qlora_weight_double_quant_block_size: int | None = key(None, "Another name for weight_double_quant_block_size.")

    def check_together(self) -> None:
        for name in _NF4_KEYS:
            if self.is_set(name) and self.weight_quantize_algo != NF4:
                raise UserError(f"{name} is a setting of NF4. Set weight_quantize_algo to nf4, or remove {name}.")

    @property
    def wants_unquantized(self) -> bool:
        return self.weight_quantize_algo == UNQUANTIZED

    def describes(self, held: Quantization | None) -> bool:
        """Whether the keys that are set are true of a model that is held so."""
        if self.weight_quantize_algo is None:
            return True
        if held is None:
            return self.wants_unquantized
        values = {
            "weight_quantize_algo": held.algorithm,
            "weight_blocksize": held.block_size,
            "weight_double_quant": held.double_quant,
            "weight_double_quant_block_size": held.double_quant_block_size,
        }
        return all(getattr(self, name) == value for name, value in values.items() if self.is_set(name))

    def quantization(self) -> Quantization | None:
        if self.weight_quantize_algo is None or self.wants_unquantized:
            return None
        return Quantization(
            self.weight_quantize_algo,
            self.weight_blocksize,
            self.weight_double_quant,
            self.weight_double_quant_block_size,
        )
