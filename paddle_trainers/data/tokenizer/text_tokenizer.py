"""A model's tokenizer and chat template, read without importing Paddle."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from paddle_trainers.data.tokenizer.prefix_space import apply_space_settings
from paddle_trainers.data.tokenizer.slow_tokenizers import convert_tokenizer
from paddle_trainers.data.tokenizer.template_files import folder_template
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object, write_json, write_text

TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_KEPT_SETTINGS = ("model_max_length", "model_input_names", "padding_side")
# Where two files have the same key, the later one wins.
_CONFIG_FILES = ("config.json", "generation_config.json", "special_tokens_map.json", "tokenizer_config.json")
PARALLELISM_VARIABLE = "TOKENIZERS_PARALLELISM"
_USER_CHOSE_PARALLELISM = PARALLELISM_VARIABLE in os.environ


class TextTokenizer:
    """Text to token ids and back, with no padding or truncation of its own.

    `chat_template` is Jinja source or None. Preparing data sets it to the template that the rows went through.
    """

    def __init__(self, backend: Tokenizer, config: dict[str, Any], chat_template: str | None = None) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.chat_template = chat_template
        self.kept_settings = {name: config[name] for name in _KEPT_SETTINGS if name in config}
        self._add_configured_tokens(config.get("added_tokens_decoder") or {})
        self.model_stop_ids = self._valid_ids(config.get("eos_token_id"))
        self.special_tokens = self._find_special_tokens(config)
        marked = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        backend.add_special_tokens(sorted(set(self.special_tokens.values()) - marked))

    @classmethod
    def from_folder(cls, folder: str | Path) -> "TextTokenizer":
        folder = Path(folder)
        config = _read_configs(folder)
        file = folder / "tokenizer.json"
        if file.is_file():
            backend = _read_tokenizer(file)
        else:
            backend, own_settings = convert_tokenizer(folder, config)
            config = {**own_settings, **config}
        apply_space_settings(backend, config)
        return cls(backend, config, folder_template(folder))

    def _add_configured_tokens(self, tokens: dict[str, Any]) -> None:
        """Add tokens that the config lists, as `transformers` does. One that the vocabulary has keeps its id."""
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        for _, token in sorted(tokens.items(), key=lambda item: int(item[0])):
            if token["content"] not in added:
                traits = {name: token[name] for name in ("lstrip", "rstrip", "normalized", "special") if name in token}
                self.backend.add_tokens([AddedToken(token["content"], **traits)])

    def _valid_ids(self, declared: object) -> tuple[int, ...]:
        """A config gives one id, a list of them, or none."""
        ids = declared if isinstance(declared, list) else [declared]
        return tuple(index for index in ids if type(index) is int and 0 <= index < self.vocab_size)

    def _find_special_tokens(self, config: dict[str, Any]) -> dict[str, str]:
        """By role. The model's first stop token stands in for a missing EOS, and EOS for a missing pad token."""
        tokens = {}
        for role in TOKEN_ROLES:
            text = _token_text(config.get(role))
            if text and self.backend.token_to_id(text) is not None:
                tokens[role] = text
        if "eos_token" not in tokens and self.model_stop_ids:
            tokens["eos_token"] = self.backend.id_to_token(self.model_stop_ids[0])
        if "eos_token" in tokens:
            tokens.setdefault("pad_token", tokens["eos_token"])
        return tokens

    def _role_id(self, role: str) -> int:
        if role not in self.special_tokens:
            raise UserError(f"The tokenizer has no {role}. Name one of its tokens as such in tokenizer_config.json.")
        return self.backend.token_to_id(self.special_tokens[role])

    @cached_property
    def eos_id(self) -> int:
        return self._role_id("eos_token")

    @cached_property
    def pad_id(self) -> int:
        return self._role_id("pad_token")

    @property
    def vocab_size(self) -> int:
        return self.backend.get_vocab_size(with_added_tokens=True)

    @cached_property
    def leading_ids(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text, such as BOS."""
        encoding = self.backend.encode("a")
        mask = encoding.special_tokens_mask
        return encoding.ids[: mask.index(0)] if 0 in mask else []

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256((self.backend.to_str() + json.dumps(self.special_tokens)).encode()).hexdigest()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return self.backend.encode(text, add_special_tokens=special_tokens).ids

    def encode_many(self, texts: Sequence[str], special_tokens: bool = True) -> list[list[int]]:
        with _all_cores():
            return [row.ids for row in self.backend.encode_batch_fast(texts, add_special_tokens=special_tokens)]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Encoding]:
        """Encodings that know each token's characters, with no special tokens added."""
        with _all_cores():
            return self.backend.encode_batch(texts, add_special_tokens=False)

    def decode(self, ids: Iterable[int], special_tokens: bool = False) -> str:
        """The text of `ids`. Negative ones, such as the label -100, are left out."""
        return self.backend.decode([int(index) for index in ids if index >= 0], skip_special_tokens=not special_tokens)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write files that this class, `load_tokenizer` and `transformers` 4 and 5 all read."""
        folder = Path(folder)
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self.kept_settings,
            **self.special_tokens,
        }
        if self.chat_template is not None:
            config["chat_template"] = self.chat_template
        write_text(folder / "tokenizer.json", self.backend.to_str())
        write_json(folder / "tokenizer_config.json", config)
        # Left by an earlier save, these would win over the template above.
        for name in ("chat_template.jinja", "chat_template.json"):
            (folder / name).unlink(missing_ok=True)


def _read_tokenizer(file: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises plain Exception.
        raise UserError(f"{file} is not a readable tokenizer ({error}). Restore it from its source.") from error


def _read_configs(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name in _CONFIG_FILES:
        if (folder / name).is_file():
            values = read_json_object(folder / name)
            config.update({key: value for key, value in values.items() if value is not None})
    return config


def _token_text(token: object) -> str | None:
    """A config gives a token as its text, or as an object with `content`."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


@contextmanager
def _all_cores() -> Iterator[None]:
    """Tokenise in threads, then turn them off: left undecided, the library warns in every forked loader worker."""
    if _USER_CHOSE_PARALLELISM:
        yield
        return
    os.environ[PARALLELISM_VARIABLE] = "true"
    try:
        yield
    finally:
        os.environ[PARALLELISM_VARIABLE] = "false"
