"""The config keys that a trainer and its task read, beyond PaddleNLP's TrainingArguments."""

from dataclasses import dataclass

from paddle_trainers.config.checks import above, at_least, between, one_of, share_below
from paddle_trainers.config.generation import GenerationSettings
from paddle_trainers.config.keys import Effect, key
from paddle_trainers.config.task_names import LANGUAGE_MODEL_TASKS, ROW_TASKS
from paddle_trainers.metrics.text import TOKENIZERS


@dataclass
class TrainerSettings(GenerationSettings):
    """`TrainerSettings.of(args)` reads them from FinetuneArguments, or from any subclass of TrainingArguments."""

    lr_scheduler: str | None = key(
        None,
        "linear, cosine, cosine_w_restarts, polynomial, constant or constant_w_warmup.",
        effects=Effect.CHANGES_TRAINING,
        page="reference/runs.md#schedules-and-optimizers",
    )
    lr_decay_ratio: float | None = key(
        None,
        "Where the linear schedule ends, as a share of the rate. By default 0.1 for causal models, else 0.",
        check=between(0, 1),
        effects=Effect.CHANGES_TRAINING,
    )
    decay_steps: int = key(
        0, "The step at which the schedule ends, if not the last.", check=at_least(0), effects=Effect.CHANGES_TRAINING
    )
    adafactor: bool = key(False, "Use Adafactor in place of AdamW.", page="reference/runs.md#schedules-and-optimizers")
    sortish_sampler: bool = key(
        False,
        "Sort each 50 steps' rows by length, and shuffle the steps. That saves padding on the stock path.",
        effects=Effect.REFUSES_RESUME,
    )
    label_smoothing: float = key(
        0.0,
        "The share of each label's weight that is spread over all classes; for dpo, over a pair's two orders.",
        check=share_below(1),
        effects=Effect.CHANGES_TRAINING,
    )
    ignore_pad_token_for_loss: bool = key(
        True,
        "With false, the model is also trained on its labels' padding.",
        effects=Effect.CHANGES_TRAINING,
        tasks=("seq2seq",),
    )
    neftune: bool = key(
        False,
        "Add uniform noise to the embeddings while training.",
        effects=Effect.CHANGES_TRAINING,
        tasks=("causal_lm",),
    )
    neftune_noise_alpha: float = key(
        5.0,
        "The size of that noise is alpha / sqrt(row length x width).",
        check=at_least(0),
        effects=Effect.CHANGES_TRAINING,
        tasks=("causal_lm",),
    )
    sequence_parallel_size: int = key(
        1,
        "Split each sequence of a decoder over this many ranks.",
        check=above(0),
        tasks=("causal_lm", *ROW_TASKS),
        page="reference/runs.md#many-ranks",
    )
    paddlenlp_checkpoints: bool = key(
        False,
        "Under sharding stage 2 or 3, tensor or pipeline parallelism, save and resume PaddleNLP's own files.",
        tasks=("causal_lm",),
        page="reference/runs.md#many-ranks",
    )

    eval_on_start: bool = key(False, "Also evaluate before the first step.")
    early_stopping_patience: int | None = key(
        None,
        "Stop after this many evaluations with no new best.",
        check=at_least(1),
        effects=Effect.CHANGES_TRAINING,
        page="reference/runs.md",
    )
    eval_with_do_generation: bool = key(
        False,
        "Also generate text when evaluating, and score it.",
        tasks=LANGUAGE_MODEL_TASKS,
        aliases=("predict_with_generate",),
    )
    predict_with_generate: bool = key(False, "Another name for eval_with_do_generation.")
    val_max_target_length: int | None = key(None, "Another name for tgt_length.")
    eval_beams: int | None = key(None, "Another name for num_beams.")
    accuracy_unit: str = key(
        "token",
        "token or sequence: what a language model's accuracy counts.",
        check=one_of(("token", "sequence")),
        effects=Effect.CHANGES_SCORES,
        tasks=LANGUAGE_MODEL_TASKS,
        page="reference/tasks.md#labelled-rows",
    )
    metric_tokenizer: str = key(
        "auto",
        "How ROUGE and BLEU split text: auto or legacy.",
        check=one_of(TOKENIZERS),
        effects=Effect.CHANGES_SCORES,
        tasks=LANGUAGE_MODEL_TASKS,
        page="reference/runs.md#rouge-and-bleu",
    )
    metric_lowercase: bool = key(
        False,
        "Lower-case text before ROUGE and BLEU.",
        effects=Effect.CHANGES_SCORES,
        tasks=LANGUAGE_MODEL_TASKS,
        page="reference/runs.md#rouge-and-bleu",
    )

    profiler_options: str | None = key(
        None,
        "Profile some steps, as 'batch_range=[10,20];profile_path=trace.json'.",
        page="reference/runs.md#the-two-paths",
    )
    benchmark: bool = key(
        False,
        "Only train, with no evaluation, saving or report_to, and end with the lines "
        "`Effective_Tokens_per_second: <n>` and `Benchmark done.`",
    )
    benchmark_warmup_steps: int = key(2, "How many first steps the speed summaries leave out.", check=at_least(0))
    count_work: bool = key(
        False,
        "Count operator calls, FLOPs and bytes in each step, which slows the run.",
        page="reference/gate.md#counted-work",
    )

    def check_together(self) -> None:
        self.predict_with_generate = self.eval_with_do_generation
