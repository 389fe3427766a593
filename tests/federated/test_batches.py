from paddle_trainers.federated.batches import ATCCollator
from tests.federated.support import END, TOKENS


def test_a_target_ends_with_the_end_token_unless_it_was_cut(vocabulary):
    red = TOKENS.index("red")
    pub = TOKENS.index("pub")
    rows = [{"input_ids": [5, red, 6], "labels": labels} for labels in ([5, red, pub, 6], [5, red, pub], [-100])]
    labels = ATCCollator("seq2seq", vocabulary)(rows)["labels"]
    assert labels.tolist() == [[red, pub, END], [red, pub, -100], [-100] * 3]
