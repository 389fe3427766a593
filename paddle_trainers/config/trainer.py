"""Our settings beyond PaddleNLP's TrainingArguments. Imports no Paddle."""

from dataclasses import dataclass, field, fields
from typing import Any

from paddle_trainers.console import notice
from paddle_trainers.errors import UserError

# Each task, and the module in jobs/ whose `build(args)` serves it.
TASKS = {
    "causal_lm": "causal_lm",
    "seq2seq": "seq2seq",
    **dict.fromkeys(("classification", "reranker", "embedding", "span_qa"), "tasks"),
}
# The other names of a key. The last two are those of PaddleNLP's Seq2SeqTrainingArguments.
ALIASES = {
    "val_max_target_length": "tgt_length",
    "eval_beams": "num_beams",
    "generation_max_length": "tgt_length",
    "generation_num_beams": "num_beams",
}
SEARCH_KEYS = ("num_beams", "length_penalty", "min_new_tokens", "no_repeat_ngram_size")


def key(default: Any, purpose: str) -> Any:
    """A config key, with its line in --help."""
    return field(default=default, metadata={"help": purpose})


def require(settings: Any, name: str, holds: bool, rule: str) -> None:
    if not holds:
        raise UserError(f"{name} must be {rule}, not {getattr(settings, name)!r}.")


@dataclass
class TrainerSettings:
    fast_path: bool = key(True, "Run the model over unpadded tokens with fused kernels.")
    threads: int | None = key(None, "CPU threads of each rank. By default the ranks share the machine's cores.")
    lr_scheduler: str | None = key(
        None, "linear, cosine, cosine_w_restarts, polynomial, constant or constant_w_warmup."
    )
    lr_decay_ratio: float | None = key(None, "Where the linear schedule ends, as a share of the rate: 0.1 for a Llama.")
    decay_steps: int = key(0, "The step at which the schedule ends, if not the last.")
    adafactor: bool = key(False, "Use Adafactor in place of AdamW.")
    sortish_sampler: bool = key(False, "Make each step of rows of similar length, and shuffle the steps.")
    label_smoothing: float = key(0.0, "The share of each label's weight that is spread over all classes.")
    neftune: bool = key(False, "Add noise to the embeddings while training.")
    neftune_noise_alpha: float = key(5.0, "The size of that noise.")
    eval_on_start: bool = key(False, "Evaluate once before the first step.")
    early_stopping_patience: int | None = key(None, "Stop after this many evaluations with no new best.")
    tgt_length: int = key(256, "The most new tokens to generate for a row.")
    val_max_target_length: int | None = key(None, "Another name for tgt_length.")
    min_new_tokens: int = key(0, "The fewest tokens to generate before a row may end.")
    no_repeat_ngram_size: int = key(0, "Never write the same run of this many tokens twice. 0 allows any.")
    num_beams: int = key(1, "Search with this many beams.")
    eval_beams: int | None = key(None, "Another name for num_beams.")
    length_penalty: float = key(1.0, "A beam's score is its log-probability / length ** length_penalty.")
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
        settings.take_aliases(args)
        settings.check_trainer_settings()
        return settings

    def take_aliases(self, source: Any) -> None:
        """Takes the values that `source` has under another name of a key."""
        for alias, name in ALIASES.items():
            if (value := getattr(source, alias, None)) is None:
                continue
            if getattr(self, name) not in (value, getattr(TrainerSettings, name)):
                raise UserError(f"{alias}={value} and {name}={getattr(self, name)} are one setting. Remove one.")
            setattr(self, name, value)

    def check_trainer_settings(self) -> None:
        self.take_aliases(self)
        for name in ("threads", "tgt_length", "num_beams", "early_stopping_patience"):
            require(self, name, getattr(self, name) is None or getattr(self, name) >= 1, "at least 1")
        for name in ("decay_steps", "neftune_noise_alpha", "top_k", "benchmark_warmup_steps"):
            require(self, name, getattr(self, name) >= 0, "at least 0")
        require(self, "label_smoothing", 0 <= self.label_smoothing < 1, "at least 0 and below 1")
        require(self, "lr_decay_ratio", 0 <= (self.lr_decay_ratio or 0) <= 1, "between 0 and 1")
        self._check_search()

    def _check_search(self) -> None:
        require(self, "min_new_tokens", 0 <= self.min_new_tokens <= self.tgt_length, "between 0 and tgt_length")
        require(self, "no_repeat_ngram_size", self.no_repeat_ngram_size >= 0, "at least 0")
        require(self, "length_penalty", abs(self.length_penalty) <= 20, "between -20 and 20")
        if self.num_beams > 1 and self.top_k != 1:
            raise UserError("num_beams asks for beam search, and top_k for sampling. Set one of them to 1.")
        if self.num_beams == 1 and self.length_penalty != 1:
            raise UserError("length_penalty ranks beams, and num_beams is 1. Raise num_beams, or remove the penalty.")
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
    predict_with_generate: bool = key(False, "Another name for eval_with_do_generation.")
    ignore_pad_token_for_loss: bool = key(True, "With false, a seq2seq model is also trained on its labels' padding.")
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

    def check_job_settings(self) -> None:
        """Joins the two names for generating, and refuses the keys of text generation that this task would ignore."""
        generates = self.eval_with_do_generation or self.predict_with_generate
        self.eval_with_do_generation = self.predict_with_generate = generates
        if self.task != "seq2seq" and not self.ignore_pad_token_for_loss:
            raise UserError(f"ignore_pad_token_for_loss is for task=seq2seq, and the task is {self.task}. Remove it.")
        for name in SEARCH_KEYS:
            if getattr(self, name) == getattr(TrainerSettings, name):
                continue
            if self.task not in ("causal_lm", "seq2seq"):
                raise UserError(f"{name} is for generating text, which task={self.task} does not do. Remove it.")
            if not generates:
                notice(f"{name} has no effect on this run's evaluation, since predict_with_generate is off.")
