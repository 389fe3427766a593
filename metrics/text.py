"""ROUGE and BLEU of generated text."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paddle_trainers.errors import UserError, nearest

TOKENIZERS = ("auto", "legacy")
_ROUGE_KEYS = ("rouge1", "rouge2", "rougel")
_BLEU_ORDER = 4
_PLACES = 4


class _TokenizerRules(NamedTuple):
    rouge: Callable[[str, str], tuple[float, float, float]]
    bleu_tokens: Callable[[str], str]
    bleu_smoothing: str


def _load_rules(tokenizer: str) -> _TokenizerRules:
    """The scoring libraries are imported only now: accuracy and `--help` do without them."""
    if tokenizer == "auto":
        from paddle_trainers.metrics.auto import BLEU_SMOOTHING, bleu_tokens, rouge
    elif tokenizer == "legacy":
        from paddle_trainers.metrics.legacy import BLEU_SMOOTHING, bleu_tokens, rouge
    else:
        raise UserError(
            f"There is no metric tokenizer {tokenizer!r}.{nearest(str(tokenizer), TOKENIZERS)} "
            f"Choose from: {', '.join(TOKENIZERS)}."
        )
    return _TokenizerRules(rouge, bleu_tokens, BLEU_SMOOTHING)


class TextScores:
    """Scores rows one at a time, and keeps only sums and n-gram counts.

    ROUGE is the F score against a row's best reference, averaged over rows. BLEU is one figure for the corpus,
    against all of each row's references. An empty output scores 0 and stays in both.
    """

    def __init__(self, tokenizer: str = "auto", lowercase: bool = False) -> None:
        from sacrebleu.metrics import BLEU

        self._rules = _load_rules(tokenizer)
        self._lowercase = lowercase
        self._bleu = BLEU(tokenize="none", force=True)
        self._rows = 0
        self._rouge_sums = np.zeros(len(_ROUGE_KEYS))
        self._matched_ngrams = np.zeros(_BLEU_ORDER, dtype=np.int64)
        self._output_ngrams = np.zeros(_BLEU_ORDER, dtype=np.int64)
        self._reference_length = 0

    def add(self, output: str, tgt: str, references: Sequence[str] | None = None) -> None:
        """Score `output` against `references`, or against `tgt` if there are none."""
        if isinstance(references, str):
            raise UserError(f"Row {self._rows + 1}: the references are one string. Put it in a list.")
        wanted = [tgt] if references is None or len(references) == 0 else list(references)
        for text in [output, *wanted]:
            if not isinstance(text, str):
                raise UserError(
                    f"Row {self._rows + 1}: ROUGE and BLEU need strings, not {type(text).__name__}. "
                    "Decode token ids to text first."
                )
        if self._lowercase:
            output = output.lower()
            wanted = [text.lower() for text in wanted]
        tokens = self._rules.bleu_tokens
        counts = self._bleu.corpus_score([tokens(output)], [[tokens(text)] for text in wanted])
        self._rouge_sums += np.max([self._rules.rouge(output, text) for text in wanted], axis=0)
        self._matched_ngrams += counts.counts
        self._output_ngrams += counts.totals
        self._reference_length += counts.ref_len
        self._rows += 1

    def result(self) -> dict[str, float]:
        """`rouge1`, `rouge2`, `rougel` and `bleu4` of the rows so far, from 0 to 1, to 4 places."""
        if not self._rows:
            raise UserError("There are no rows to score. Give at least one output with its target.")
        bleu = self._bleu.compute_bleu(
            self._matched_ngrams.tolist(),
            self._output_ngrams.tolist(),
            sys_len=int(self._output_ngrams[0]),
            ref_len=self._reference_length,
            smooth_method=self._rules.bleu_smoothing,
        )
        scores = dict(zip(_ROUGE_KEYS, self._rouge_sums / self._rows, strict=True))
        scores["bleu4"] = bleu.score / 100
        return {key: round(float(score), _PLACES) for key, score in scores.items()}


def compute_metrics(
    preds: Sequence[str],
    targets: Sequence[str],
    *,
    references: Sequence[Sequence[str] | None] | None = None,
    tokenizer: str = "auto",
    lowercase: bool = False,
) -> dict[str, float]:
    """`rouge1`, `rouge2`, `rougel` and `bleu4`, from 0 to 1. A row's `references`, if any, replace its target."""
    if isinstance(preds, str) or isinstance(targets, str):
        raise UserError(
            "compute_metrics takes lists of strings. Put a single prediction and its target in a list each."
        )
    if references is None:
        references = [None] * len(preds)
    for name, column in (("targets", targets), ("references", references)):
        if len(column) != len(preds):
            raise UserError(f"preds has {len(preds)} rows and {name} has {len(column)}. Give one entry a row in each.")
    scores = TextScores(tokenizer, lowercase)
    for output, target, row_references in zip(preds, targets, references, strict=True):
        scores.add(output, target, row_references)
    return scores.result()
