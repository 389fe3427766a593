"""What `generate` and `chat` are asked for, checked before the weights load. Imports no Paddle."""

from dataclasses import dataclass
from functools import cached_property

from paddle_trainers.checkpoint.model_folders import config_of, tokenizer_folder
from paddle_trainers.config.inference import InferenceSettings
from paddle_trainers.data.io.encodings import check_text
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.tokenizer.template_choice import chosen_template
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import context_length
from paddle_trainers.models.families import family_of


@dataclass
class GenerationRequest:
    model: str
    settings: InferenceSettings
    trained_on_chat: bool | None  # whether a run trained through a chat template; None for any other model

    def __post_init__(self) -> None:
        config = config_of(self.model)
        family = family_of(config)
        if family.is_task_model(config):
            raise UserError(
                f"{self.model} is an encoder or has a task's head, and writes no text. Name a language model. "
                "To get a task's predictions for new rows, use finetune with do_predict, the task, and this model as "
                "model_name_or_path."
            )
        self.is_encoder_decoder = family.is_encoder_decoder and family.is_supported
        self.context_length = context_length(config)
        if self.settings.system is not None:
            self._check_system(self.settings.system)

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer.from_folder(tokenizer_folder(self.model))

    @cached_property
    def has_template(self) -> bool:
        return chosen_template(self.settings, self.tokenizer) is not None

    def require_template(self, feature: str, advice: str) -> None:
        """`advice` is a sentence, without its full stop, on how to do without the feature."""
        if self.is_encoder_decoder:
            raise UserError(f"{feature} needs turns, and {self.model} is an encoder-decoder, which has none. {advice}.")
        if not self.has_template:
            raise UserError(
                f"{feature} needs a chat template, and none is in use for {self.model}. {advice}, or set "
                "chat_template to a template or to 'default'."
            )

    def _check_system(self, text: str) -> None:
        self.require_template("system", "Put its text into the prompts")
        try:
            check_text(text, "it")
        except RowError as error:
            raise UserError(f"Cannot use the system text: {error}.") from error
