"""The config keys of LoRA."""

from dataclasses import dataclass

from paddle_trainers.config.checks import at_least, share_below
from paddle_trainers.config.keys import Effect, Settings, key
from paddle_trainers.config.task_names import DECODER_TASKS


@dataclass
class LoraSettings(Settings):
    lora: bool = key(False, "Freeze the model and train LoRA weights.")
    lora_path: str | None = key(None, "Start from this LoRA folder: one of our runs, PaddleNLP's or peft's.")
    lora_rank: int = key(8, "The rank of each LoRA term.", check=at_least(1), needs="lora")
    lora_alpha: float | None = key(None, "LoRA's alpha: twice the rank by default, or 4 with rslora.", needs="lora")
    lora_dropout: float = key(
        0.0,
        "Dropout on the input of each LoRA term.",
        check=share_below(1),
        effects=Effect.CHANGES_TRAINING,
        needs="lora",
    )
    lora_target_modules: list[str] | None = key(
        None, "Layer names or patterns. By default all-linear: every linear layer but the head.", needs="lora"
    )
    rslora: bool = key(False, "Scale LoRA by alpha / sqrt(rank), not alpha / rank.", needs="lora")
    lora_plus_scale: float = key(
        1.0, "How many times the learning rate LoRA's B matrices get.", effects=Effect.CHANGES_TRAINING, needs="lora"
    )
    use_dora: bool = key(False, "DoRA: also train the length of each output's weights.", needs="lora")
    rank_pattern: dict[str, int] | None = key(
        None, "Other ranks for some layers, as v_proj=16.", needs="lora", aliases=("lora_rank_pattern",)
    )
    alpha_pattern: dict[str, float] | None = key(
        None, "Other alphas for some layers, as v_proj=32.", needs="lora", aliases=("lora_alpha_pattern",)
    )
    modules_to_save: list[str] | None = key(
        None,
        "Layers to train whole beside LoRA, such as norm or lm_head.",
        needs="lora",
        aliases=("lora_modules_to_save",),
    )
    trainable_token_indices: list[int] | None = key(
        None, "Train these tokens' rows of the embedding and the head.", tasks=DECODER_TASKS, needs="lora"
    )
    train_untrained_tokens: bool = key(
        True,
        "With LoRA, train the rows of the data's special tokens that the model never learnt.",
        tasks=DECODER_TASKS,
        off_value=False,
    )
    additional_special_tokens: list[str] | None = key(
        None, "Add these tokens to the tokenizer and the model, with LoRA or without.", tasks=DECODER_TASKS
    )
    lora_rank_pattern: dict[str, int] | None = key(None, "Another name for rank_pattern.")
    lora_alpha_pattern: dict[str, float] | None = key(None, "Another name for alpha_pattern.")
    lora_modules_to_save: list[str] | None = key(None, "Another name for modules_to_save.")

    def check_together(self) -> None:
        if self.lora_path is not None:
            self.lora = True
