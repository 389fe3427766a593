"""The config keys that say which model a run loads."""

from dataclasses import dataclass

from paddle_trainers.config.checks import at_least
from paddle_trainers.config.keys import Effect, Settings, key


@dataclass
class ModelSettings(Settings):
    model_name_or_path: str | None = key(
        None, "A Hugging Face name, a Hugging Face or PaddleNLP folder, or a run.", page="reference/models.md"
    )
    revision: str | None = key(
        None,
        "A branch, tag or commit of a model on the Hub. By default the commit in the cache, or else main.",
        page="reference/models.md#revisions-on-the-hub",
    )
    tokenizer_name_or_path: str | None = key(None, "The same for the tokenizer. By default the model's.")
    continue_training: bool = key(
        True, "Start from the model's weights. With false they are random.", effects=Effect.CHANGES_TRAINING
    )
    use_flash_attention: bool | None = key(
        None,
        "On the stock path on a GPU, use flash attention. By default it is on where the model is split over ranks.",
    )
    pad_to_multiple_of: int | None = key(
        None, "Pad batches to a multiple of this length. The fast path runs no padding.", check=at_least(1)
    )
    pad_to_max_length: bool = key(False, "Pad batches to max_length. The fast path runs no padding.")
