"""Recognises a tokenizer by its structure in tokenizer.json. llama.cpp has each kind built in, and takes its name."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from paddle_trainers.data.tokenizer.prefix_space import SPACE
from paddle_trainers.errors import UserError

Part: TypeAlias = Mapping[str, Any]  # of tokenizer.json

SENTENCEPIECE = "sentencepiece"

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_ONE_DIGIT = r"\p{N}"


def _by_letters(digits: str) -> str:
    return "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", digits, _SIGNS + r"[\r\n]*", _SPACES])


def _by_case(word_end: str, digits: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{word_end}", f"{_LEAD}{_UPPER}+{_LOWER}*{word_end}"]
    return "|".join([*words, digits, _SIGNS + r"[\r\n/]*", _SPACES])


# llama.cpp's names, by how a text is split into words and by whether a word that is a token skips the merges.
_BYTE_LEVEL_KINDS: dict[tuple[tuple[str, ...], bool], str] = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_by_letters(_UP_TO_THREE_DIGITS),), True): "llama-bpe",
    ((_by_letters(_UP_TO_THREE_DIGITS),), False): "dbrx",
    ((_by_letters(_ONE_DIGIT),), False): "qwen2",
    ((_by_case("", _ONE_DIGIT),), True): "tekken",
    ((_by_case(f"{_CONTRACTIONS}?", _UP_TO_THREE_DIGITS),), False): "gpt-4o",
}
_SPELLS_SPACES: tuple[Part, ...] = (
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    {"type": "Metaspace", "replacement": SPACE, "split": False},
)
_ADDS_A_SPACE = {"type": "Prepend", "prepend": SPACE}
_SPLITS_AT_SPACES = {"type": "Split", "pattern": {"String": " "}}  # Gemma's, after which none is left


def tokenizer_kind(description: Part) -> str:
    """SENTENCEPIECE, or llama.cpp's name for a byte-level pre-tokenizer. Any other tokenizer is refused."""
    model = description["model"]
    if model["type"] != "BPE":
        raise unknown_tokenizer(f"is of type {model['type']}")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise unknown_tokenizer(f"has {key}={model[key]!r}")
    normalizers = _steps(description["normalizer"], "normalizers")
    splitters = _steps(description["pre_tokenizer"], "pretokenizers")
    if splitters and splitters[-1]["type"] == "ByteLevel":
        return _byte_level_kind(model, normalizers, splitters)
    _check_sentencepiece(model, normalizers, splitters)
    return SENTENCEPIECE


def unknown_tokenizer(trait: str) -> UserError:
    return UserError(
        f"The tokenizer {trait}, so llama.cpp would make other tokens of a text than training did. Export the run in "
        "the format transformers instead."
    )


def _byte_level_kind(model: Part, normalizers: list[Part], splitters: list[Part]) -> str:
    for step in normalizers:
        if step["type"] != "NFC":  # llama.cpp leaves that out, and nearly all text is in that form already
            raise unknown_tokenizer(f"has the normalizer {step}")
    splits = tuple(filter(None, map(_split, splitters)))
    ignores_merges = bool(model.get("ignore_merges"))
    if (splits, ignores_merges) not in _BYTE_LEVEL_KINDS:
        raise unknown_tokenizer(f"has the pre-tokenizer {list(splits)} with ignore_merges={ignores_merges}")
    return _BYTE_LEVEL_KINDS[splits, ignores_merges]


def _split(step: Part) -> str | None:
    """What the step splits a text by; None if it does not."""
    if _is(step, {"type": "ByteLevel", "add_prefix_space": False}):
        return "ByteLevel" if step["use_regex"] else None
    if _is(step, {"type": "Digits", "individual_digits": True}):
        return "Digits"
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if keeps_matches and "Regex" in step.get("pattern", {}):
        return step["pattern"]["Regex"]
    return str(step)


def _check_sentencepiece(model: Part, normalizers: list[Part], splitters: list[Part]) -> None:
    harmless: list[Part] = [_ADDS_A_SPACE, *_SPELLS_SPACES]
    if _SPELLS_SPACES[0] in normalizers:
        harmless.append(_SPLITS_AT_SPACES)
    steps = normalizers + splitters
    for step in steps:
        if not any(_is(step, known) for known in harmless):
            raise unknown_tokenizer(f"has the step {step}")
    if not any(_is(step, known) for step in steps for known in _SPELLS_SPACES):
        raise unknown_tokenizer("is neither byte-level nor of SentencePiece's kind")
    if not model.get("byte_fallback") or model.get("ignore_merges"):
        raise unknown_tokenizer("is of SentencePiece's kind, but lacks byte_fallback or has ignore_merges")


def _steps(part: Part | None, key: str) -> list[Part]:
    if part is None:
        return []
    if part["type"] == "Sequence":
        return [step for inner in part[key] for step in _steps(inner, key)]
    return [part]


def _is(step: Part, traits: Part) -> bool:
    return all(step.get(key) == value for key, value in traits.items())
