"""The `auto` tokenizer: characters in scripts written without spaces, words in all others.

English gets the numbers of `rouge-score` and `sacrebleu`. The overlaps of ROUGE are counted here, because
`rouge_score.rouge_scorer` takes seconds to import NLTK for a stemmer that we do not use.
"""

import unicodedata
from collections import Counter

import regex
from rouge_score.tokenize import tokenize as english_words
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a
from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp

from paddle_trainers.metrics.subsequence import SubsequenceTable

BLEU_SMOOTHING = "exp"

_SCRIPTS = ("Han", "Hiragana", "Katakana", "Bopomofo", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
# Unicode gives these to no one script: CJK punctuation, the kana length and voicing signs, full-width punctuation.
_SHARED = r"\u3001-\u303f\u30a0\u30fb\u30fc\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff65\uff70\uff9e\uff9f"
_UNSPACED = regex.compile("[" + "".join(rf"\p{{Script={script}}}" for script in _SCRIPTS) + _SHARED + "]")
# Vowel signs and accents are marks, and Persian and Indic words hold joiners. A mark by itself is a Thai vowel or
# tone, unless it only selects the look of an emoji.
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}\u200c\u200d]*|(?!\p{Script=Inherited})\p{M}")
_13A = Tokenizer13a()


def _spaced(text: str) -> str:
    """One spelling for each accented letter, and spaces around each character of an unspaced script."""
    return _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFC", text))


def _words(text: str) -> list[str]:
    """Lower-cased runs of letters and digits: the rule of `rouge-score`, which itself knows only a to z."""
    if text.isascii():
        return english_words(text, None)
    return _WORD.findall(_spaced(text.lower()))


def _f_score(shared: int, output_size: int, reference_size: int) -> float:
    """2PR / (P + R), where P = shared / output_size and R = shared / reference_size."""
    return 2 * shared / (output_size + reference_size) if shared else 0.0


def _ngrams(words: list[str], n: int) -> Counter[tuple[str, ...]]:
    shifted = [words[start:] for start in range(n)]
    return Counter(zip(*shifted, strict=False))


def _rouge_n(output: list[str], reference: list[str], n: int) -> float:
    output_ngrams = _ngrams(output, n)
    reference_ngrams = _ngrams(reference, n)
    shared = output_ngrams & reference_ngrams
    return _f_score(shared.total(), output_ngrams.total(), reference_ngrams.total())


def _rouge_l(output: list[str], reference: list[str]) -> float:
    longest = SubsequenceTable(output, reference).length()
    return _f_score(longest, len(output), len(reference))


def rouge(output: str, reference: str) -> tuple[float, float, float]:
    """The F scores of ROUGE-1, ROUGE-2 and ROUGE-L."""
    output_words = _words(output)
    reference_words = _words(reference)
    return (
        _rouge_n(output_words, reference_words, 1),
        _rouge_n(output_words, reference_words, 2),
        _rouge_l(output_words, reference_words),
    )


def bleu_tokens(text: str) -> str:
    """The tokens of mteval-v13a, joined by spaces."""
    tokens = _13A(_spaced(text).rstrip())
    # sacrebleu would keep the last 65,536 texts, twice over.
    Tokenizer13a.__call__.cache_clear()
    TokenizerRegexp.__call__.cache_clear()
    return tokens
