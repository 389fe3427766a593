"""Our settings beyond PaddleNLP's TrainingArguments. Imports no Paddle."""

from dataclasses import dataclass, field, fields
from typing import Any

from paddle_trainers.errors import UserError

# Each task, and the module in jobs/ whose `build(args)` serves it.
TASKS = {
    "causal_lm": "causal_lm",
    "seq2seq": "seq2seq",
    **dict.fromkeys(("classification", "reranker", "embedding", "span_qa"), "tasks"),
}


def key(default: Any, purpose: str) -> Any:
    """A config key, with its line in --help."""
    return field(default=default, metadata={"help": purpose})


def require(settings: Any, name: str, holds: bool, rule: str) -> None:
    if not holds:
        raise UserError(f"{name} must be {rule}, not {getattr(settings, name)!r}.")


@dataclass
class TrainerSettings:
    fast_path: bool = key(True, "Run a Llama over unpadded tokens with fused kernels.")
    threads: int | None = key(None, "CPU threads of each rank. By default the ranks share the machine's cores.")
    lr_scheduler: str | None = key(
        None, "linear, cosine, cosine_w_restarts, polynomial, constant or constant_w_warmup."
    )
    lr_decay_ratio: float | None = key(None, "Where the linear schedule ends, as a share of the rate: 0.1 for a Llama.")
    decay_steps: int = key(0, "The step at which the schedule ends, if not the last.")
    adafactor: bool = key(False, "Use Adafactor in place of AdamW.")
    label_smoothing: float = key(0.0, "The share of each label's weight that is spread over all classes.")
    neftune: bool = key(False, "Add noise to the embeddings while training.")
    neftune_noise_alpha: float = key(5.0, "The size of that noise.")
    eval_on_start: bool = key(False, "Evaluate once before the first step.")
    early_stopping_patience: int | None = key(None, "Stop after this many evaluations with no new best.")
    tgt_length: int = key(256, "The most new tokens to generate for a row.")
    top_k: int = key(1, "Sample from this many likeliest tokens: 1 is greedy, 0 is all.")
    top_p: float = key(1.0, "Of those, sample from the fewest that hold this much probability.")
    temperature: float = key(1.0, "Divides the logits before sampling.")
    metric_tokenizer: str = key("auto", "How ROUGE and BLEU split text: auto or legacy.")
    metric_lowercase: bool = key(False, "Lower-case text before ROUGE and BLEU.")
    profiler_options: str | None = key(None, "Profile some steps, as 'batch_range=[10,20];profile_path=trace.json'.")
    benchmark: bool = key(
        False, "Only train: no evaluation, saving or report_to. Prints the benchmark's closing lines."
    )
    benchmark_warmup_steps: int = key(2, "How many first steps the speed summaries leave out.")
    count_work: bool = key(False, "Count operator calls, FLOPs and bytes in each step, which slows the run.")

    @classmethod
    def of(cls, args: Any) -> "TrainerSettings":
        """Those that `args` has, of whatever class it is, and the defaults for the rest."""
        settings = TrainerSettings(**{f.name: getattr(args, f.name) for f in fields(cls) if hasattr(args, f.name)})
        settings.check_trainer_settings()
        return settings

    def check_trainer_settings(self) -> None:
        for name in ("threads", "tgt_length", "early_stopping_patience"):
            require(self, name, getattr(self, name) is None or getattr(self, name) >= 1, "at least 1")
        for name in ("decay_steps", "neftune_noise_alpha", "top_k", "benchmark_warmup_steps"):
            require(self, name, getattr(self, name) >= 0, "at least 0")
        require(self, "label_smoothing", 0 <= self.label_smoothing < 1, "at least 0 and below 1")
        require(self, "lr_decay_ratio", 0 <= (self.lr_decay_ratio or 0) <= 1, "between 0 and 1")
        require(self, "top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        require(self, "temperature", self.temperature > 0, "above 0")
        if self.top_k == 1 and (self.top_p, self.temperature) != (1, 1):
            raise UserError(
                "top_p and temperature apply to sampling, and top_k=1 is greedy. Set top_k to 0 or above 1."
            )


@dataclass
class JobSettings:
    """What the command needs to build a model and a trainer."""

    task: str = key("causal_lm", f"The job: {', '.join(TASKS)}.")
    model_name_or_path: str | None = key(None, "A Hugging Face name, a Hugging Face or PaddleNLP folder, or a run.")
    tokenizer_name_or_path: str | None = key(None, "The same for the tokenizer, if it is not the model's.")
    continue_training: bool = key(True, "Start from the model's weights. With false they are random.")
    use_flash_attention: bool = key(False, "On the stock path on a GPU, use flash attention.")
    eval_with_do_generation: bool = key(False, "Also generate text when evaluating, and score it.")
    pad_to_multiple_of: int | None = key(
        None, "Pad batches to a multiple of this length. The fast path runs no padding."
    )
    pad_to_max_length: bool = key(False, "Pad batches to max_length. The fast path runs no padding.")
    lora: bool = key(False, "Freeze the model and train LoRA weights.")
    lora_path: str | None = key(None, "Start from this LoRA folder: one of our runs, PaddleNLP's or peft's.")
    lora_rank: int = key(8, "The rank of each LoRA term.")
    lora_alpha: float | None = key(None, "LoRA's alpha: twice the rank by default, or 4 with rslora.")
    lora_dropout: float = key(0.0, "Dropout on the input of each LoRA term.")
    lora_target_modules: list[str] | None = key(
        None, "Layer names or patterns. By default every linear layer but the head."
    )
    rslora: bool = key(False, "Scale LoRA by alpha / sqrt(rank), not alpha / rank.")
    lora_plus_scale: float = key(1.0, "How many times the learning rate LoRA's B matrices get.")
    upload_to: str | None = key(None, "Copy the results to this gs://, s3:// or local path.")
    upload_checkpoints: bool = key(False, "Copy each checkpoint there too.")
