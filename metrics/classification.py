"""Scores of predicted labels and numbers."""

from collections.abc import Sequence

import numpy as np


def label_scores(predicted: Sequence[Sequence[str]], wanted: Sequence[Sequence[str]]) -> dict[str, float]:
    """Each row has a list of labels. `accuracy` asks for the whole list; F1 is over the labels that occur in either."""
    from sklearn.metrics import accuracy_score, f1_score
    from sklearn.preprocessing import MultiLabelBinarizer

    names = sorted({name for row in (*predicted, *wanted) for name in row})
    if not names:
        return {"accuracy": 1.0}
    # One column alone would be read as two classes, so there is a spare one that nothing scores.
    binarizer = MultiLabelBinarizer(classes=[*names, None], sparse_output=True)
    truth = binarizer.fit_transform(wanted)
    guess = binarizer.fit_transform(predicted)
    scores = {"accuracy": float(accuracy_score(truth, guess))}
    for average in ("macro", "micro"):
        scores[f"{average}_f1"] = float(f1_score(truth, guess, labels=range(len(names)), average=average))
    return scores


def correlations(predicted: Sequence[float], wanted: Sequence[float]) -> dict[str, float]:
    """`pearson` and `spearman`; both are 0 where either side is constant."""
    from scipy import stats

    if np.ptp(predicted) == 0 or np.ptp(wanted) == 0:
        return {"pearson": 0.0, "spearman": 0.0}
    return {
        "pearson": float(np.corrcoef(predicted, wanted)[0, 1]),
        "spearman": float(stats.spearmanr(predicted, wanted)[0]),
    }
