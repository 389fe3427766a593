"""The sentence that a comparison opens with: what differs, and by how much."""

from collections.abc import Mapping, Sequence

import numpy as np

from paddle_trainers.bench.formatting import format_factor, format_number, format_percent, join_words
from paddle_trainers.bench.gate.intervals import ERROR_RATE, estimate_difference
from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, UNCLEAR, Comparison, Finding
from paddle_trainers.bench.records.folders import ran_in_rounds
from paddle_trainers.bench.records.measures import PEAK_MEMORY, STEP_TIME
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.changes import find_changes
from paddle_trainers.bench.reports.figures import MEASURES, figures_of
from paddle_trainers.bench.reports.scores import group_scores, score_title
from paddle_trainers.bench.reports.tables import cell_text
from paddle_trainers.timing import PHASES

_MAX_SETTINGS = 3
_MAX_VALUE_LENGTH = 40
_NEGLIGIBLE = 0.01  # a change of speed or memory below this is not worth words
# The sentence quotes the first of these that every job has.
_MAIN_METRICS = ("rougel", "f1", "macro_f1", "ndcg", "spearman", "loss")
_MAIN_SCORES = [f"{split}_{metric}" for split in ("eval", "test") for metric in _MAIN_METRICS]


def opening_sentence(groups: Sequence[RunGroup], comparison: Comparison | None) -> str:
    """Empty where nothing is compared."""
    if comparison and groups:
        return _of_verdict(groups, comparison)
    if comparison:
        return _of_counts(comparison)
    if len(groups) == 2:
        return _of_two(groups)
    return _of_many(groups) if len(groups) > 2 else ""


# A verdict of the gate


def _of_verdict(groups: Sequence[RunGroup], comparison: Comparison) -> str:
    clauses = [_finding_clause(finding, comparison) for finding in comparison.findings]
    said = join_words([clause for clause in clauses if clause]) or "is within every limit"
    return f"Compared with the base, the candidate{_own_settings(groups)} {said}."


def _finding_clause(finding: Finding, comparison: Comparison) -> str:
    """Empty for a measure other than time of which there is nothing to say."""
    if finding.name == STEP_TIME and finding.ratio is not None:
        return _time_clause(finding, finding.ratio, comparison.moved_phases)
    if finding.name == PEAK_MEMORY and finding.ratio is not None:
        if finding.status == UNCLEAR and abs(finding.ratio - 1) >= _NEGLIGIBLE:
            return f"may use {_memory_change(finding.ratio)}"
        if finding.status == REGRESSION or (_is_clear(finding) and abs(finding.ratio - 1) >= _NEGLIGIBLE):
            return f"uses {_memory_change(finding.ratio)}"
        return ""
    if finding.status == PASS:
        return ""
    verb = "has" if finding.status == REGRESSION else "may have"
    return f"{verb} a different {finding.name}"


def _time_clause(finding: Finding, ratio: float, moved_phases: Sequence[str]) -> str:
    if finding.low is None or finding.high is None:
        return f"took {_time_change(ratio)} per step (in a single run, which cannot rule out noise)"
    if finding.status == UNCLEAR:
        return f"takes anywhere from {_time_change(finding.low)} to {_time_change(finding.high)} per step"
    if finding.status == PASS and (not _is_clear(finding) or abs(ratio - 1) < _NEGLIGIBLE):
        margin = max(finding.high - 1, 1 - finding.low, 0.001)
        return f"is as fast to within {format_percent(margin)}"
    named = [name for name in moved_phases if name in PHASES]  # the others stand for the rest of a step
    where = ""
    if named and named[0] == moved_phases[0]:
        where = f" (mostly in the {join_words(named)} {'phase' if len(named) == 1 else 'phases'})"
    return f"takes {_time_change(ratio)} per step{where}"


def _is_clear(finding: Finding) -> bool:
    return finding.low is not None and finding.high is not None and not finding.low <= 1 <= finding.high


def _of_counts(comparison: Comparison) -> str:
    changed = []
    for finding in comparison.findings:
        if finding.ratio is not None and finding.ratio != 1:
            changed.append(f"{_amount(finding.ratio, 'more', 'fewer', 'as many')} {finding.name}")
        elif finding.status == REGRESSION:
            changed.append(f"{finding.name} where there were none")
    if not changed:
        return "The job does the same work as its baseline."
    return f"Compared with its baseline, the job has {join_words(changed)}."


# Jobs side by side, with no verdict


def _of_two(groups: Sequence[RunGroup]) -> str:
    first, second = groups
    clauses = []
    scores = [group_scores(group) for group in groups]
    name = _shared_score(scores, [*_MAIN_SCORES, "train_loss"])
    if name:
        old, new = (format_number(each[name]) for each in scores)
        if old != new:
            clauses.append(f"scores {new} against {old} in {score_title(name)}")
        elif name != "train_loss":
            clauses.append(f"has the same {score_title(name)} ({new})")

    speed_measure = _speed_measure(groups)
    speed = _clear_ratio(groups, speed_measure) if speed_measure else None
    if speed is not None:
        clauses.append("shows no clear change in speed" if speed == 1 else f"trains {_speed_change(speed)}")
    memory = _clear_ratio(groups, "peak_memory_mb")
    if memory is not None and memory != 1:
        clauses.append(f"uses {_memory_change(memory)}")

    if not clauses:
        return f"{first.label} and {second.label} have no score or timing in common."
    return f"Compared with {first.label}, {second.label}{_own_settings(groups)} {join_words(clauses)}."


def _of_many(groups: Sequence[RunGroup]) -> str:
    clauses = []
    scores = [group_scores(group) for group in groups]
    name = _shared_score(scores, _MAIN_SCORES)
    if name:
        values = [each[name] for each in scores]
        best, worst = (min(values), max(values)) if name.endswith("_loss") else (max(values), min(values))
        if format_number(best) == format_number(worst):
            clauses.append(f"all have the same {score_title(name)} ({format_number(best)})")
        else:
            spread = f"{format_number(best)}, against {format_number(worst)} at worst"
            clauses.append(f"{groups[values.index(best)].label} has the best {score_title(name)} ({spread})")

    measure = _speed_measure(groups)
    if measure:
        slowest, *_, fastest = sorted(groups, key=lambda group: figures_of(group.runs)[measure].value)
        speed = _clear_ratio([slowest, fastest], measure)
        if speed is None or speed <= 1:
            clauses.append("none is clearly the fastest")
        else:
            word = "as" if speed >= 2 else "than"
            clauses.append(f"{fastest.label} trains fastest ({_speed_change(speed)} {word} {slowest.label})")

    changed = _shortened(list(find_changes(groups)))
    differing = f" that differ in {join_words(changed)}" if changed else ""
    said = join_words(clauses) or "no score or timing is common to all"
    return f"Of {len(groups)} jobs{differing}, {said}."


def _shared_score(scores: Sequence[Mapping[str, float]], names: Sequence[str]) -> str | None:
    return next((name for name in names if all(name in each for each in scores)), None)


def _speed_measure(groups: Sequence[RunGroup]) -> str | None:
    figures = [figures_of(group.runs) for group in groups]
    return next((name for name in ("tokens_per_second", "ips") if all(name in each for each in figures)), None)


def _clear_ratio(pair: Sequence[RunGroup], measure: str) -> float | None:
    """The second job's over the first's: 1 if that is negligible or within the noise, and None if either lacks it."""
    old, new = (np.array([MEASURES[measure].of_run(run) for run in group.runs], dtype=float) for group in pair)
    if not all(values.size and (values > 0).all() for values in (old, new)):
        return None
    difference = estimate_difference(np.log(old), np.log(new), paired=ran_in_rounds(pair))
    low, high = difference.bounds(ERROR_RATE)
    is_noise = difference.standard_error is not None and low <= 0 <= high
    ratio = float(np.exp(difference.value))
    return 1 if is_noise or abs(ratio - 1) < _NEGLIGIBLE else ratio


# Words


def _own_settings(pair: Sequence[RunGroup]) -> str:
    """In brackets, what the second job sets otherwise than the first, unless its label says so already."""
    settings = []
    for key, (_, value) in find_changes(pair).items():
        text = cell_text(value)
        if f"{key}=" not in pair[1].label:
            settings.append(f"{key}={text}" if len(text) <= _MAX_VALUE_LENGTH else f"another {key}")
    return f" ({join_words(_shortened(settings))})" if settings else ""


def _shortened(settings: list[str]) -> list[str]:
    if len(settings) <= _MAX_SETTINGS + 1:
        return settings
    return [*settings[:_MAX_SETTINGS], f"{len(settings) - _MAX_SETTINGS} more settings"]


def _amount(ratio: float, more: str, less: str, times: str) -> str:
    if ratio >= 2:
        return f"{format_factor(ratio)} times {times}"
    size = format_percent(ratio - 1) if abs(ratio - 1) >= 0.001 else "under 0.1%"
    return f"{size} {more if ratio >= 1 else less}"


def _time_change(ratio: float) -> str:
    return _amount(ratio, "longer", "less time", "as long")


def _speed_change(ratio: float) -> str:
    return _amount(ratio, "faster", "slower", "as fast")


def _memory_change(ratio: float) -> str:
    return f"{_amount(ratio, 'more', 'less', 'as much')} memory"
