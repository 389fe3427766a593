"""The config keys of generating text, and of how a model runs."""

from dataclasses import dataclass

from paddle_trainers.config.checks import at_least, between, must_be, require
from paddle_trainers.config.keys import Effect, Settings, key
from paddle_trainers.config.task_names import LANGUAGE_MODEL_TASKS
from paddle_trainers.errors import UserError


def _check_temperature(name: str, value: float) -> None:
    if not value > 0:
        raise UserError(f"{name} must be above 0, not {value!r}. Greedy is the default (top_k 1), and needs no {name}.")


@dataclass
class RuntimeSettings(Settings):
    fast_path: bool = key(
        True, "Run the model over unpadded tokens with fused kernels.", page="reference/runs.md#the-two-paths"
    )
    threads: int | None = key(
        None,
        "CPU threads of each rank. By default all physical cores, shared among the machine's ranks.",
        check=at_least(1),
    )


@dataclass
class GenerationSettings(RuntimeSettings):
    """All that a generator reads. The aliases that start with generation_ are Seq2SeqTrainingArguments' names."""

    tgt_length: int = key(
        256,
        "The most new tokens to generate for a row.",
        check=at_least(1),
        effects=Effect.FROM_RUN | Effect.CHANGES_SCORES,
        tasks=LANGUAGE_MODEL_TASKS,
        aliases=("val_max_target_length", "generation_max_length"),
    )
    min_new_tokens: int = key(
        0,
        "The fewest tokens to generate before a row may end.",
        effects=Effect.SEARCH | Effect.FROM_RUN,
        tasks=LANGUAGE_MODEL_TASKS,
    )
    no_repeat_ngram_size: int = key(
        0,
        "Never generate the same run of this many tokens twice. 0 allows any.",
        check=at_least(0),
        effects=Effect.SEARCH | Effect.FROM_RUN,
        tasks=LANGUAGE_MODEL_TASKS,
    )
    num_beams: int = key(
        1,
        "Search with this many beams.",
        check=at_least(1),
        effects=Effect.SEARCH | Effect.FROM_RUN,
        tasks=LANGUAGE_MODEL_TASKS,
        aliases=("eval_beams", "generation_num_beams"),
    )
    length_penalty: float = key(
        1.0,
        "A beam's score is its log-probability / length ** length_penalty.",
        check=between(-20, 20),
        effects=Effect.SEARCH | Effect.FROM_RUN,
        tasks=LANGUAGE_MODEL_TASKS,
    )
    top_k: int = key(
        1,
        "Sample from this many likeliest tokens: 1 is greedy, 0 is all. A row's sample depends on seed and its prompt "
        "alone.",
        check=at_least(0),
        effects=Effect.CHANGES_SCORES,
        tasks=LANGUAGE_MODEL_TASKS,
    )
    top_p: float = key(
        1.0,
        "Of those, sample from the fewest that hold this much probability.",
        check=must_be("above 0 and at most 1", lambda share: 0 < share <= 1),
        effects=Effect.CHANGES_SCORES,
        tasks=LANGUAGE_MODEL_TASKS,
    )
    temperature: float = key(
        1.0,
        "Divides the logits before sampling.",
        check=_check_temperature,
        effects=Effect.CHANGES_SCORES,
        tasks=LANGUAGE_MODEL_TASKS,
    )

    def check_together(self) -> None:
        check_min_new_tokens(self.min_new_tokens, self.tgt_length)
        if self.num_beams > 1 and self.top_k != 1:
            raise UserError("num_beams asks for beam search, and top_k for sampling. Set one of them to 1.")
        if self.num_beams == 1 and self.length_penalty != 1:
            raise UserError("length_penalty ranks beams, and num_beams is 1. Raise num_beams, or remove the penalty.")
        if self.top_k == 1 and (self.top_p != 1 or self.temperature != 1):
            raise UserError(
                "top_p and temperature apply to sampling, and top_k=1 is greedy. Set top_k to 0 or above 1."
            )


def check_min_new_tokens(min_new_tokens: int, tgt_length: int) -> None:
    require("min_new_tokens", min_new_tokens, 0 <= min_new_tokens <= tgt_length, "between 0 and tgt_length")
