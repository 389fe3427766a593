"""The config keys that say how rows become tokens."""

import json
from dataclasses import KW_ONLY, dataclass
from datetime import date
from typing import Any

from paddle_trainers.config.checks import at_least, must_be
from paddle_trainers.config.keys import Effect, key, keys_of
from paddle_trainers.config.sources import SourceSettings
from paddle_trainers.config.task_names import DECODER_TASKS, PROMPT_TASKS
from paddle_trainers.errors import UserError

DEFAULT_SRC_LENGTH = 1024
PLAIN_PROMPT = "{src}"


def _check_prompt_template(name: str, template: str) -> None:
    if PLAIN_PROMPT not in template:
        raise UserError(f"{name} must contain {PLAIN_PROMPT}, which stands for each row's prompt.")


def _check_template_kwargs(name: str, variables: dict[str, object]) -> None:
    try:
        json.dumps(variables, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} may hold only what JSON can: {error}.") from error
    for variable, value in variables.items():
        if value in ("False", "FALSE"):
            raise UserError(
                f"In {name}, {variable} is the text {value!r}, which a template takes as true. Write false."
            )


def _is_date(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except (TypeError, ValueError):
        return False


@dataclass
class DataSettings(SourceSettings):
    prompt_template: str = key(
        PLAIN_PROMPT,
        "Text around each prompt, in which {src} stands for the prompt.",
        check=_check_prompt_template,
        effects=Effect.TOKENIZING | Effect.FROM_RUN,
        tasks=PROMPT_TASKS,
    )
    chat_template: str | None = key(
        None,
        "A Jinja template or its file, 'default', or 'none'. The model's if unset.",
        effects=Effect.TOKENIZING | Effect.CACHE_NEUTRAL,  # the cache goes by the text of the template in use
        tasks=DECODER_TASKS,
        off_value="none",
    )
    src_length: int = key(
        DEFAULT_SRC_LENGTH,
        "The most tokens of a prompt. Longer ones lose their start.",
        check=at_least(1),
        effects=Effect.TOKENIZING | Effect.FROM_RUN,
        tasks=PROMPT_TASKS,
    )
    max_length: int = key(
        2048,
        "The most tokens of a row, prompt and target together.",
        check=at_least(2),
        effects=Effect.TOKENIZING | Effect.FROM_RUN,
    )
    autoregressive: bool = key(
        False,
        "Train on every token, prompts included. Rows then need no target.",
        effects=Effect.READING,
        tasks=("causal_lm",),
    )
    lazy: bool = key(
        False, "Keep rows on disk. They always are, so either value gives the same run.", effects=Effect.CACHE_NEUTRAL
    )
    zero_padding: bool = key(
        False,
        "Join training rows, in order and isolated, into rows of up to max_length.",
        effects=Effect.CACHE_NEUTRAL,
        tasks=("causal_lm",),
    )
    greedy_zero_padding: bool = key(
        False,
        "As zero_padding, but choose the rows that fill each one best.",
        effects=Effect.CACHE_NEUTRAL,
        tasks=("causal_lm",),
    )
    max_train_samples: int | None = key(
        None, "Use only this many rows from the start of train.", check=at_least(1), effects=Effect.CACHE_NEUTRAL
    )
    max_eval_samples: int | None = key(
        None,
        "Use only this many rows from the start of dev, and of test.",
        check=at_least(1),
        effects=Effect.CACHE_NEUTRAL,
    )
    _: KW_ONLY  # so that the released keys keep their positions
    chat_template_kwargs: dict[str, Any] | None = key(
        None,
        "Variables of the chat template, such as enable_thinking=false.",
        check=_check_template_kwargs,
        effects=Effect.TOKENIZING | Effect.CACHE_NEUTRAL,  # they become part of the template's text
        tasks=DECODER_TASKS,
    )
    chat_template_date: str | None = key(
        None,
        "The day that a chat template takes for today. If unset, the day on which the run began.",
        check=must_be("a day, such as 2025-01-31", _is_date),
        effects=Effect.TOKENIZING | Effect.FROM_RUN | Effect.CACHE_NEUTRAL,  # the cache goes by the day in use
        tasks=DECODER_TASKS,
    )

    def check_together(self) -> None:
        if self.src_length >= self.max_length and self.src_length != DEFAULT_SRC_LENGTH:
            raise UserError(
                f"src_length ({self.src_length}) must be below max_length ({self.max_length}), which counts prompt "
                "and target together: a long prompt would leave no room for its target."
            )

    def cache_key(self) -> dict[str, object]:
        """The values that cached rows depend on: those of every data key that is not declared CACHE_NEUTRAL."""
        keys = keys_of(DataSettings).values()
        return {each.name: getattr(self, each.name) for each in keys if Effect.CACHE_NEUTRAL not in each.effects}
