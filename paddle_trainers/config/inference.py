"""The keys of `generate` and `chat`."""

from dataclasses import dataclass

from paddle_trainers.config.checks import at_least, one_of, valid_seed
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.config.keys import Effect, key, key_like, keys_of, keys_with, own_keys
from paddle_trainers.config.quantization import QuantizationSettings


@dataclass
class InferenceSettings(QuantizationSettings, GenerationSettings, DataSettings):
    """Of the data keys, only those in GENERATE_KEYS can be given."""

    system: str | None = key(None, "A system turn for each conversation that has none. It needs a chat template.")
    revision: str | None = key_like(FinetuneSettings, "revision")
    batch_size: int = key(16, "How many prompts are answered at a time.", check=at_least(1))
    seed: int = key(42, "The seed of sampling.", check=valid_seed)
    dtype: str | None = key(
        None,
        "Of the weights and products: float32, bfloat16 or float16. By default half precision on a GPU, and float32 on "
        "a CPU.",
        check=one_of(("float32", "bfloat16", "float16")),
    )


GENERATE_KEYS = (
    *(each.name for each in own_keys(InferenceSettings)),
    "columns",
    *keys_with(DataSettings, Effect.TOKENIZING),
    *keys_of(GenerationSettings),
    *keys_of(QuantizationSettings),
)
# A chat reads no file, never cuts its conversation, and shows each token as it is chosen.
_NOT_FOR_CHAT = ("batch_size", "columns", "src_length", "max_length", "num_beams", "length_penalty")
CHAT_KEYS = tuple(name for name in GENERATE_KEYS if name not in _NOT_FOR_CHAT)
