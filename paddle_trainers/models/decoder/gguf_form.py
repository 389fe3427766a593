"""What llama.cpp computes for a family, which decides how a model is written as GGUF, and which ones are refused."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from paddle_trainers.errors import UserError

GGUFKeys: TypeAlias = dict[str, int | float | str]  # a value's type is its type in the file


@dataclass(frozen=True)
class GGUFForm:
    """One of llama.cpp's architectures. The defaults are what most of them do."""

    architecture: str
    activation: str = "silu"  # by its name in the kernels
    pairs_neighbours: bool = False  # as `Rope.interleaved`
    rope_scalings: tuple[str, ...] = ()
    window_period: int | None = None  # the last of every so many layers has no sliding window; None if no layer has
    has_biases: bool = False  # whether it adds those that the family's linear layers can have
    has_own_head_dim: bool = True  # false if the heads must add up to hidden_size
    head: Literal["any", "tied", "own"] = "any"  # whether it uses the embedding, or a matrix of the head's own


def differs_in_llama_cpp(feature: str) -> UserError:
    return UserError(
        f"The model has {feature}, which llama.cpp does not compute for its family, so it cannot be written as GGUF. "
        "Export it in the format transformers instead."
    )
