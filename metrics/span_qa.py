"""Exact match and F1 of an answer, as SQuAD defines them, from 0 to 1."""

import string
from collections import Counter
from collections.abc import Sequence

import regex

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CJK_PUNCTUATION = regex.compile(r"[\u3001-\u3003\u3008-\u3011\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f]")
_ARTICLE = regex.compile(r"\b(a|an|the)\b")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]")


def answer_words(text: str) -> list[str]:
    """In lower case, less punctuation and English articles. In scripts without spaces each character is a word."""
    text = _CJK_PUNCTUATION.sub("", text.lower()).translate(_PUNCTUATION)
    text = _ARTICLE.sub(" ", text)
    return _UNSPACED.sub(r" \g<0> ", text).split()


def _f1(predicted: list[str], wanted: list[str]) -> float:
    if not (predicted and wanted):
        return float(predicted == wanted)
    shared = Counter(predicted) & Counter(wanted)
    return 2 * shared.total() / (len(predicted) + len(wanted))


def answer_scores(prediction: str, answers: Sequence[str]) -> dict[str, float]:
    """The best `exact_match` and `f1` over the answers. With none, only an empty prediction is right."""
    predicted = answer_words(prediction)
    wanted = [words for words in map(answer_words, answers) if words]
    if not wanted:
        wanted = [[]]
    return {"exact_match": float(predicted in wanted), "f1": max(_f1(predicted, words) for words in wanted)}
