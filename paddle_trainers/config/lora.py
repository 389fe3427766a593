"""The config keys of LoRA."""

from dataclasses import dataclass

from paddle_trainers.config.checks import at_least, share_below
from paddle_trainers.config.keys import Effect, Settings, key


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
        None, "Layer names or patterns. By default every linear layer but the head.", needs="lora"
    )
    rslora: bool = key(False, "Scale LoRA by alpha / sqrt(rank), not alpha / rank.", needs="lora")
    lora_plus_scale: float = key(
        1.0, "How many times the learning rate LoRA's B matrices get.", effects=Effect.CHANGES_TRAINING, needs="lora"
    )

    def check_together(self) -> None:
        if self.lora_path is not None:
            self.lora = True
