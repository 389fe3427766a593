"""The `legacy` tokenizer: the character-level scores of PaddleNLP's original LlamaTrainer.

The `rouge` package cuts text into sentences at each ".", and counts a repeated n-gram once.
"""

from rouge import Rouge
from rouge.rouge_score import f_r_p_rouge_n

from paddle_trainers.metrics.subsequence import SubsequenceTable

BLEU_SMOOTHING = "none"

_NGRAMS = Rouge(metrics=["rouge-1", "rouge-2"])


def _sentences(spaced: str) -> list[list[str]]:
    """As the package reads them: a blank sentence holds one empty token."""
    return [sentence.split() or [""] for sentence in spaced.split(".") if sentence]


def _rouge_l(output: str, reference: str) -> float:
    """The package's summary-level ROUGE-L. Its own code recurses once a token, and fails near 1,000 characters."""
    output_sentences = _sentences(output)
    reference_sentences = _sentences(reference)
    shared: set[str] = set()
    for reference_sentence in reference_sentences:
        for output_sentence in output_sentences:
            shared |= SubsequenceTable(reference_sentence, output_sentence).distinct_tokens()
    output_tokens = {token for sentence in output_sentences for token in sentence}
    reference_tokens = {token for sentence in reference_sentences for token in sentence}
    return f_r_p_rouge_n(len(output_tokens), len(reference_tokens), len(shared))["f"]


def rouge(output: str, reference: str) -> tuple[float, float, float]:
    """The F scores of ROUGE-1, ROUGE-2 and ROUGE-L; 0 where the package finds no sentence."""
    output = " ".join(output)
    reference = " ".join(reference)
    try:
        (scores,) = _NGRAMS.get_scores(output, reference)
    except ValueError:
        return 0.0, 0.0, 0.0
    return scores["rouge-1"]["f"], scores["rouge-2"]["f"], _rouge_l(output, reference)


def bleu_tokens(text: str) -> str:
    """A token for every character, written as its code so that white space counts too."""
    return " ".join(str(ord(character)) for character in text)
