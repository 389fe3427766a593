import numpy as np
import pytest
from sklearn.metrics import f1_score, ndcg_score

from paddle_trainers.metrics.classification import correlations, label_scores
from paddle_trainers.metrics.ranking import ranking_scores
from paddle_trainers.metrics.span_qa import answer_scores


def test_label_lists_score_as_their_indicator_matrices():
    truth, guess = np.random.RandomState(0).rand(2, 30, 3) > 0.5
    found = label_scores(
        *([[name for name, on in zip("abc", row, strict=True) if on] for row in x] for x in (guess, truth))
    )
    wanted = {f"{average}_f1": f1_score(truth, guess, average=average) for average in ("macro", "micro")}
    assert found == pytest.approx({**wanted, "accuracy": (truth == guess).all(axis=1).mean()})
    assert label_scores([["a"], []], [["a"], ["a"]])["macro_f1"] == pytest.approx(2 / 3)


def test_correlations():
    assert correlations([1, 2, 10], [1, 2, 3]) == pytest.approx({"pearson": 9 / np.sqrt(146 / 3 * 2), "spearman": 1})
    assert correlations([1, 1], [1, 2]) == {"pearson": 0, "spearman": 0}


def test_ranking():
    random = np.random.RandomState(0)
    for _ in range(20):
        scores = random.rand(7)
        labels = random.permutation([1, 1, 0, 0, 0, 0, random.randint(2)])
        rank = 1 + (scores > scores[labels == 1].max()).sum()
        assert ranking_scores(scores, labels) == pytest.approx(
            {"mrr": 1 / rank, "ndcg": ndcg_score([labels], [scores])}
        )
    assert ranking_scores([0, 0, 0], [1, 0, 0])["mrr"] == 1 / 3


@pytest.mark.parametrize(
    ("prediction", "answers", "exact", "f1"),
    [
        ("The  Eiffel Tower!", ["Paris", "eiffel tower"], 1, 1),
        ("in Paris, France", ["Paris"], 0, 0.5),
        ("", [], 1, 1),
        ("Paris", [], 0, 0),
        ("", ["Paris"], 0, 0),
        ("北京市", ["北京。"], 0, 0.8),
    ],
)
def test_answers(prediction, answers, exact, f1):
    assert answer_scores(prediction, answers) == pytest.approx({"exact_match": exact, "f1": f1})
