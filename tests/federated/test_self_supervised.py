import numpy as np
import pytest

from paddle_trainers.federated import self_supervised
from tests.federated.support import BEGIN, END, MASK, SEPARATOR, SPECIAL, TOKENS

WORDS = len(SPECIAL)


def spelled(ids):
    return " ".join({BEGIN: "<", END: ">", SEPARATOR: "|"}.get(number, TOKENS[number]) for number in ids)


def texts(vocabulary, count, seed):
    random = np.random.RandomState(seed)
    np.random.seed(seed)
    return [
        self_supervised.framed_text(random.randint(WORDS, len(TOKENS), random.randint(1, 30)), vocabulary)
        for _ in range(count)
    ]


def test_sentences_are_parted_and_framed(vocabulary):
    ids = vocabulary.tokenizer.backend.encode("What is red??", "The pub is 3.5 old. The hill").ids
    assert (
        spelled(self_supervised.framed_text(ids, vocabulary))
        == "< what is red ? ? | the pub is 3 . 5 old . | the hill >"
    )
    long = self_supervised.framed_text(vocabulary.tokenizer.encode("red. " * 23), vocabulary)
    assert (len(long), long[-1]) == (48, END)


def test_masking_picks_15_percent_and_treats_them_80_10_10(vocabulary):
    given = texts(vocabulary, 3000, 0)
    original = np.concatenate(given)
    inputs, labels = map(np.concatenate, zip(*self_supervised.mask_tokens(given, vocabulary), strict=True))
    picked = labels != -100
    plain = original >= WORDS
    assert picked[plain].mean() == pytest.approx(0.15, abs=0.006)
    assert not picked[~plain].any()
    assert (labels[picked] == original[picked]).all()
    assert (inputs[~picked] == original[~picked]).all()
    assert (inputs[picked] == MASK).mean() == pytest.approx(0.8, abs=0.015)
    assert (inputs[picked] == original[picked]).mean() == pytest.approx(0.1 + 0.1 / 18, abs=0.012)
    assert not np.isin(inputs[picked], [0, BEGIN, END, SEPARATOR, 5, 6]).any()


@pytest.mark.parametrize("seed", range(20))
def test_denoising_hides_30_percent_in_collapsed_spans_and_keeps_the_frame(vocabulary, seed):
    given = texts(vocabulary, 1 + 3 * seed, seed)
    pairs = self_supervised.add_noise(given, vocabulary)
    for text, (inputs, labels) in zip(given, pairs, strict=True):
        assert labels.tolist() == text[1:].tolist()
        assert (inputs[0], inputs[-1]) == (BEGIN, END)
        assert (inputs == SEPARATOR).sum() == (text == SEPARATOR).sum()
        assert "[MASK] [MASK]" not in spelled(inputs)
        assert (np.bincount(inputs, minlength=99) <= np.bincount(text, minlength=99))[WORDS:].all()
    before, after = (sum((row >= WORDS).sum() for row in rows) for rows in (given, [row for row, _ in pairs]))
    assert 0.3 * before <= before - after <= 0.3 * before + 10
    if seed > 10:  # spans of about three tokens, cut short by the sentences' ends
        assert 1.8 < (before - after) / sum((row == MASK).sum() for row, _ in pairs) < 4


def test_denoising_shuffles_whole_sentences(vocabulary, monkeypatch):
    monkeypatch.setattr(self_supervised, "DENOISE_FRACTION", 0)
    np.random.seed(0)
    text = self_supervised.framed_text(vocabulary.tokenizer.encode("red pub. old hill. blue"), vocabulary)
    seen = {spelled(inputs) for inputs, _ in self_supervised.add_noise([text] * 60, vocabulary)}
    assert len(seen) == 6
    assert "< blue | red pub . | old hill . >" in seen
