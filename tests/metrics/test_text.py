import random
import sys
import tracemalloc
import unicodedata

import numpy as np
import pytest
import sacrebleu
from rouge import Rouge
from rouge_score.rouge_scorer import RougeScorer

from paddle_trainers.errors import UserError
from paddle_trainers.metrics import TextScores, compute_metrics

ZEROS = {"rouge1": 0, "rouge2": 0, "rougel": 0, "bleu4": 0}
ONES = dict.fromkeys(ZEROS, 1)
SAMPLE = "The the cat sat, on a mat. It's 3.5 1,000 well-known (x_y) &amp; £20-25 “so” — U.S. \n -\n ?"


def english(rng):
    return " ".join(rng.choices(SAMPLE.split(" "), k=rng.randrange(25)))


@pytest.mark.parametrize("lowercase", [False, True])
@pytest.mark.parametrize("reference_count", [1, 3])
def test_english_gets_the_numbers_of_rouge_score_and_sacrebleu(reference_count, lowercase):
    rng = random.Random(reference_count)
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"])
    for rows in [1] * 40 + [50]:
        preds = [english(rng) for _ in range(rows)]
        references = [[english(rng) for _ in range(reference_count)] for _ in preds]
        best = [scorer.score_multi(wanted, pred) for wanted, pred in zip(references, preds, strict=True)]
        expected = {key.lower(): np.mean([row[key].fmeasure for row in best]) for key in best[0]}
        streams = list(zip(*references, strict=True))
        expected["bleu4"] = sacrebleu.corpus_bleu(preds, streams, lowercase=lowercase).score / 100
        scores = compute_metrics(preds, ["unused"] * rows, references=references, lowercase=lowercase)
        assert scores == pytest.approx(expected, abs=5.1e-5)


def test_rows_may_differ_in_their_number_of_references():
    preds = ["a b c d e", "f g h i j", "k l m n o"]
    references = [["x", "a b c d e"], None, []]
    assert compute_metrics(preds, ["wrong", *preds[1:]], references=references) == ONES
    assert compute_metrics(preds[:1], preds[:1], references=[["x"]]) == ZEROS


def test_english_is_not_scored_by_letters():
    pair = ["the weather is nice today"], ["he cooks rice and yams with tea"]
    assert compute_metrics(*pair) == ZEROS
    assert compute_metrics(*pair, tokenizer="legacy")["rouge1"] == pytest.approx(0.929, abs=1e-3)


def test_chinese_is_scored_by_characters():
    scores = compute_metrics(["今天天气很好"], ["今天天气不好"])
    bleu = (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    assert scores == pytest.approx({"rouge1": 5 / 6, "rouge2": 3 / 5, "rougel": 5 / 6, "bleu4": bleu}, abs=5e-5)


@pytest.mark.parametrize(
    ("output", "tgt", "tokens"),
    [
        ("Él comió piña allí ayer", "Él comió peña allí ayer", 5),
        ("Сегодня очень хорошая погода, друг!", "сегодня очень плохая погода друг", 5),
        ("오늘 날씨가 정말 좋네요", "오늘 날씨가 정말 나쁘네요", 4),
        ("الطقس جميل جدًا اليوم", "الطقس سيئ جدًا اليوم", 4),
        ("आज मौसम बहुत अच्छा है।", "आज मौसम बहुत अच्छी है", 5),
        ("من به خانه می\u200cروم", "من به خانه می\u200cآیم", 4),
        ("コーヒーが好き。", "コーヒーが好み", 7),
        ("วันนี้ดี", "วันนี้มี", 8),
        ("我用Python3写code，好 ❤️", "我用Python2写code好", 6),
    ],
)
def test_one_changed_token_costs_one_token_in_any_script(output, tgt, tokens):
    assert compute_metrics([output], [output]) == ONES
    scores = compute_metrics([output], [tgt])
    assert scores["rouge1"] == scores["rougel"] == round(1 - 1 / tokens, 4)
    assert 0 < scores["bleu4"] < 1


def test_composed_and_decomposed_accents_are_equal():
    text = "un café très serré 한국어 がぎ"
    assert compute_metrics([unicodedata.normalize("NFD", text)], [text]) == ONES


@pytest.mark.parametrize("tokenizer", ["auto", "legacy"])
@pytest.mark.parametrize("empty", ["", "."])
def test_an_empty_prediction_scores_zero_and_stays_in_the_mean(tokenizer, empty):
    text = "one two three four five"
    assert compute_metrics([empty], [text], tokenizer=tokenizer) == ZEROS
    assert compute_metrics([text], [empty], tokenizer=tokenizer) == ZEROS
    scores = compute_metrics([empty, text], [text, text], tokenizer=tokenizer)
    assert scores["rouge1"] == scores["rouge2"] == scores["rougel"] == 0.5
    assert 0 < scores["bleu4"] < 0.5


def test_a_long_repetition_is_scored():
    assert compute_metrics(["好" * 1200], ["你好"])["rougel"] == round(2 / 1202, 4)
    # Distinct characters: precision 1/1, recall 1/2.
    assert compute_metrics(["好" * 100_000], ["你好"], tokenizer="legacy")["rougel"] == 0.6667


def original_scores(preds, targets):
    """What the `rouge` package and PaddleNLP's BLEU give on characters."""
    from paddle_trainers import framework  # noqa: F401, I001
    from paddlenlp.metrics import BLEU

    bleu = BLEU(n_size=4)
    rows = np.zeros((len(preds), 3))
    for row, pred, target in zip(rows, preds, targets, strict=True):
        bleu.add_inst(pred, [target])
        if pred not in ("", ".") and target not in ("", "."):
            row[:] = [score["f"] for score in Rouge().get_scores(" ".join(pred), " ".join(target))[0].values()]
    return dict(zip(ZEROS, np.round([*rows.mean(0), bleu.score() if any(preds) else 0], 4), strict=True))


def test_legacy_equals_the_original():
    rng = random.Random(0)
    texts = ["".join(rng.choices("aabbcdeAB天气 ..\n\u3000", k=rng.randrange(30))) for _ in range(600)]
    preds = [*texts[:300], "..", " ", ". ."]
    targets = [*texts[300:], "a..", " ", "."]
    for pred, target in zip(preds, targets, strict=True):
        assert compute_metrics([pred], [target], tokenizer="legacy") == original_scores([pred], [target])
    assert compute_metrics(preds, targets, tokenizer="legacy") == original_scores(preds, targets)


def test_legacy_equals_the_original_past_the_recursion_limit():
    rng = random.Random(1)
    alphabet = [chr(0x4E00 + offset) for offset in range(200)]
    pair = ["".join(rng.choices(alphabet, k=1500))], ["".join(rng.choices(alphabet, k=80))]
    limit = sys.getrecursionlimit()
    scores = compute_metrics(*pair, tokenizer="legacy")
    sys.setrecursionlimit(limit + 2000)
    try:
        assert scores == original_scores(*pair)
    finally:
        sys.setrecursionlimit(limit)


def test_lowercase_reaches_every_legacy_score():
    assert compute_metrics(["ABCDE"], ["abcde"], tokenizer="legacy") == ZEROS
    assert compute_metrics(["ABCDE"], ["abcde"], tokenizer="legacy", lowercase=True) == ONES


def test_memory_does_not_grow_with_the_rows():
    scores = TextScores()
    scores.add("warm up", "warm up")
    tracemalloc.start()
    try:
        for row in range(200):
            scores.add(f"{row} {'a' * 2000}", f"{row} {'b' * 2000}")
        in_use, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert in_use < 200_000  # The texts alone take 800,000 bytes.


@pytest.mark.parametrize(
    ("preds", "targets", "options", "message"),
    [
        (["a"], ["a"], {"tokenizer": "legasy"}, "Did you mean 'legacy'"),
        (["a"], ["a", "b"], {}, "preds has 1 rows and targets has 2"),
        (["a"], ["a"], {"references": []}, "references has 0"),
        (["a"], ["a"], {"references": ["a"]}, "Row 1: the references are one string"),
        (["a", [1, 2]], ["a", "b"], {}, "Row 2: .* not list"),
        ("ab", "ab", {}, "lists of strings"),
        ([], [], {}, "no rows"),
    ],
)
def test_bad_input_is_refused(preds, targets, options, message):
    with pytest.raises(UserError, match=message):
        compute_metrics(preds, targets, **options)
