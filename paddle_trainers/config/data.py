"""The config keys that say where the data is and how it becomes tokens."""

from dataclasses import dataclass, field
from typing import Any

from paddle_trainers.errors import UserError, nearest

DEFAULT_SRC_LENGTH = 1024
PLAIN_PROMPT = "{src}"
TEXT_FORMATS = ("auto", "json", "csv", "text")


def _key(default: Any, purpose: str) -> Any:
    return field(default=default, metadata={"help": purpose})


@dataclass
class DataSettings:
    dataset_name_or_path: str | None = _key(None, "A data file, a glob, or a folder with train, dev and test.")
    columns: dict[str, str] | None = _key(None, 'Your names for the fields, as {"src": "question", "tgt": "answer"}.')
    data_format: str = _key("auto", "auto, json, csv or text: how a text file is read.")
    data_encoding: str | None = _key(None, "The encoding of the data files, such as gb18030. Detected if unset.")
    data_sheet: str | None = _key(None, "The sheet to read, in a workbook where several hold data.")
    skip_bad_rows: bool = _key(False, "Skip and count bad rows instead of stopping.")
    dev_fraction: float = _key(0.0, "The share of train to hold out as dev, where the data has no dev split.")
    prompt_template: str = _key(PLAIN_PROMPT, "Text around each prompt, in which {src} stands for the prompt.")
    chat_template: str | None = _key(None, "A Jinja template or its file, 'default', or 'none'. The model's if unset.")
    src_length: int = _key(DEFAULT_SRC_LENGTH, "The most tokens of a prompt. Longer ones lose their start.")
    max_length: int = _key(2048, "The most tokens of a row, prompt and target together.")
    autoregressive: bool = _key(False, "Train on every token, prompts included. Rows then need no target.")
    lazy: bool = _key(False, "Keep rows on disk. They always are, so either value gives the same run.")
    zero_padding: bool = _key(False, "Join training rows, in order and isolated, into rows of up to max_length.")
    greedy_zero_padding: bool = _key(False, "As zero_padding, but choose the rows that fill each one best.")
    max_train_samples: int | None = _key(None, "Use only this many rows from the start of train.")
    max_eval_samples: int | None = _key(None, "Use only this many rows from the start of dev, and of test.")

    def check_data_settings(self) -> None:
        """Raise UserError for a value that no data could make right."""
        for name, least in (("max_length", 2), ("src_length", 1), ("max_train_samples", 1), ("max_eval_samples", 1)):
            value = getattr(self, name)
            if value is not None and value < least:
                raise UserError(f"{name} must be at least {least}, not {value}.")
        if self.src_length >= self.max_length and self.src_length != DEFAULT_SRC_LENGTH:
            raise UserError(
                f"src_length ({self.src_length}) must be below max_length ({self.max_length}), which counts prompt "
                "and target together: a long prompt would leave no room for its target."
            )
        if PLAIN_PROMPT not in self.prompt_template:
            raise UserError(f"prompt_template must contain {PLAIN_PROMPT}, which stands for each row's prompt.")
        if not 0 <= self.dev_fraction < 1:
            raise UserError(f"dev_fraction must be at least 0 and below 1, such as 0.1, not {self.dev_fraction}.")
        if self.data_format not in TEXT_FORMATS:
            raise UserError(
                f"data_format must be one of {', '.join(TEXT_FORMATS)}, not {self.data_format!r}."
                f"{nearest(self.data_format, TEXT_FORMATS)} Parquet, xlsx and gzip are always recognised."
            )
        try:
            "a".encode(self.data_encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise UserError(
                f"data_encoding {self.data_encoding!r} is not an encoding. Examples: utf-8, gb18030, windows-1252."
            ) from error
