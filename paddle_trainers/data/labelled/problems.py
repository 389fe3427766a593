"""Which problem a classification's labels pose. Labels with two readings stop the run."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from paddle_trainers.data.io.records import quoted
from paddle_trainers.data.labelled.numbers import plain_number, readings
from paddle_trainers.data.labelled.records import Label
from paddle_trainers.errors import UserError

_CHOICE = "Set problem_type to regression or single_label"
_FEWEST_SCORES = 5  # Fewer numbers than this, beside a word, are likely to name classes.


def infer_problem(labels: Sequence[Label]) -> str:
    """Lists mean multi_label. A score, or numbers of which some are not whole, mean regression."""
    if any(isinstance(label, list) for label in labels):
        return "multi_label"
    if any(isinstance(label, float) for label in labels):
        return "regression"
    names = sorted({str(label) for label in labels})
    numbers = {name: number for name in names if (number := plain_number(name)) is not None}
    written = [name for name in names if name not in numbers and readings(name)]
    words = [name for name in names if name not in numbers and not readings(name)]
    fractions = [name for name, number in numbers.items() if not number.is_integer()]
    if words:
        _refuse_words_among_scores(words, fractions + written)
        return "single_label"
    if written:
        lists = ", or label_separator if they are lists" if "," in written[0] else ""
        raise UserError(f"Labels such as {quoted(written, 3)} may be scores or names of classes. {_CHOICE}{lists}.")
    if not fractions:
        return "single_label"
    for same in look_alikes(names, float):
        raise UserError(f"The labels {quoted(same, 3)} are one number, but may be codes of two classes. {_CHOICE}.")
    return "regression"


def look_alikes(names: Iterable[str], plain_form: Callable[[str], Hashable]) -> list[list[str]]:
    """The groups of names that have one plain form."""
    groups = defaultdict(list)
    for name in names:
        groups[plain_form(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _refuse_words_among_scores(words: Sequence[str], scores: Sequence[str]) -> None:
    """One `n/a` would otherwise turn every score into a class."""
    if len(scores) >= _FEWEST_SCORES and len(scores) > len(words):
        raise UserError(
            f"Most labels are numbers such as {quoted(scores, 3)}, but some are not: {quoted(words, 3)}. Correct or "
            "empty those, or set problem_type to single_label if all name classes."
        )
