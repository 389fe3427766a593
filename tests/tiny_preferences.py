"""Toy preferences, as files and as token rows. Imports no Paddle."""

import numpy as np

from tests import tiny


def text_pairs(count, seed=0):
    rows = zip(tiny.text_rows(count, seed), tiny.text_rows(count, seed + 10), strict=True)
    return [{"prompt": row["src"], "chosen": row["tgt"], "rejected": f"{other['tgt']}!"} for row, other in rows]


def write_pairs(folder, train=11):
    return tiny.write_data(folder, train=text_pairs(train), dev=text_pairs(5, 1), test=text_pairs(3, 2))


def token_pairs():
    """Answers that begin alike, differ at once or only in their last token, and contain one another."""
    random = np.random.RandomState(0)

    def ids(length):
        return random.randint(2, tiny.CONFIG["vocab_size"], length).tolist()

    start = ids(4)
    rows = [
        (ids(17), start + ids(9), start + ids(12)),
        (ids(1), ids(3), [*ids(29), 0]),
        (ids(5), [*start, 7], [*start, 8]),
        (ids(3), start, start + ids(2)),
        (ids(9), start + ids(3), start[:1]),
    ]
    return [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), row, strict=True)) for row in rows]


def unpaired(pairs):
    sides = {"chosen_ids": True, "rejected_ids": False}
    return [
        {"prompt_ids": pair["prompt_ids"], "completion_ids": pair[side], "label": label}
        for pair in pairs
        for side, label in sides.items()
    ]
