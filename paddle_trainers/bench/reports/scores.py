"""The scores of a job, from whichever of its files has them."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from paddle_trainers.bench.records.outputs import read_final_results, read_logged_curves
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.records.schema import RECORD_NAME

_SPLITS = ("eval_", "test_")
_TIMINGS = ("_runtime", "_per_second")
_TITLES = {
    "ppl": "perplexity",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougel": "ROUGE-L",
    "bleu4": "BLEU-4",
    "f1": "F1",
    "macro_f1": "macro F1",
    "micro_f1": "micro F1",
    "mrr": "MRR",
    "ndcg": "nDCG",
    "pearson": "Pearson",
    "spearman": "Spearman",
}


def output_folders(group: RunGroup) -> list[Path]:
    """Where its runs may have left scores and generated rows."""
    if group.folder:
        return [group.folder]
    return [run.source.parent for run in group.runs if run.source.name == RECORD_NAME]


def final_results(folder: Path) -> dict[str, object]:
    """all_results.json. A run from Python leaves none, and has the evaluations that it logged at its last step."""
    stored = read_final_results(folder)
    if any(name.startswith(_SPLITS) for name in stored):
        return stored
    curves = read_logged_curves(folder)
    last_step = max((curve.steps[-1] for curve in curves.values()), default=None)
    logged = {
        name: float(curve.values[-1])
        for name, curve in curves.items()
        if name.startswith(_SPLITS) and curve.steps[-1] == last_step
    }
    return {**logged, **stored}


def group_scores(group: RunGroup) -> dict[str, float]:
    """The mean over its runs of each score that all of them have."""
    run_scores = [_scores_among(final_results(folder)) for folder in output_folders(group)]
    if not run_scores:
        return {}
    names = [name for name in run_scores[0] if all(name in scores for scores in run_scores)]
    return {name: fmean(scores[name] for scores in run_scores) for name in names}


def score_title(name: str) -> str:
    """As "eval ROUGE-L" for eval_rougel."""
    split, _, metric = name.partition("_")
    return f"{split} {_TITLES.get(metric, metric.replace('_', ' '))}"


def _scores_among(results: Mapping[str, object]) -> dict[str, float]:
    scores = {}
    for name in [name for prefix in (*_SPLITS, "train_loss") for name in results if name.startswith(prefix)]:
        value = results[name]
        if isinstance(value, int | float) and math.isfinite(value) and not name.endswith(_TIMINGS):
            scores[name] = value
    return scores
