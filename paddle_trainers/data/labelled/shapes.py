"""The shapes of labelled data. Each declares its fields and its tasks, and converts one row to a `TaskRow`.

To add a shape, write its converter and put it into SHAPES. reading.py does what all shapes share.
"""

import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import zip_longest

from paddle_trainers.data.io.cells import SPREADSHEET_ERRORS
from paddle_trainers.data.io.fields import as_list, as_references, as_structure, as_text, is_blank
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.labelled.numbers import as_number
from paddle_trainers.data.labelled.records import Form, Label, TaskRow

# Other names by which a field is found.
ALSO_CALLED = {
    "text_a": ("sentence1",),
    "text_b": ("sentence2",),
    "text": ("sentence",),
    "label": ("labels",),
    "query": ("anchor",),
    "positives": ("positive", "pos"),
    "negatives": ("negative", "neg"),
    "answers": ("answer",),
}


@dataclass(frozen=True)
class LabelOptions:
    """How a file's labels are read. `scored` says that they are in `score`, and not in `label`."""

    task: str
    separator: str | None
    scored: bool


@dataclass(frozen=True)
class LabelledShape:
    """A file has this shape if it has the `inputs`. `convert` gives a row of this `form`, or raises RowError."""

    form: Form
    convert: Callable[[Mapping[str, object], LabelOptions], TaskRow]
    inputs: tuple[str, ...]
    targets: tuple[str, ...]
    tasks: tuple[str, ...]

    @property
    def fields(self) -> tuple[str, ...]:
        return self.inputs + self.targets


def filled_text(value: object, name: str) -> str:
    text = as_text(value, name)
    if not text.strip():
        raise RowError(f"field {name!r} is empty")
    return text


def _text(fields: Mapping[str, object], options: LabelOptions) -> TaskRow:
    text = filled_text(fields.get("text"), "text")
    # A text alone can be embedded, but no loss can be taken of it.
    label = None if options.task == "embedding" else _label(fields, options)
    return TaskRow("text", text, [], label)


def _pair(fields: Mapping[str, object], options: LabelOptions) -> TaskRow:
    first = filled_text(fields.get("text_a"), "text_a")
    second = filled_text(fields.get("text_b"), "text_b")
    return TaskRow("pair", first, [second], _label(fields, options))


def _group(fields: Mapping[str, object], options: LabelOptions) -> TaskRow:
    def texts(name: str) -> list[str]:
        return [filled_text(text, name) for text in as_references(fields.get(name), name) or ()]

    query = filled_text(fields.get("query"), "query")
    positives = texts("positives")
    judged = positives + texts("negatives")
    unjudged = texts("documents")
    if judged and unjudged:
        raise RowError("it has documents beside positives or negatives, and must have one or the other")
    if not judged and not unjudged:
        raise RowError("it has no positives, negatives or documents")
    return TaskRow("group", query, judged or unjudged, len(positives) or None)


def _question(fields: Mapping[str, object], options: LabelOptions) -> TaskRow:
    question = filled_text(fields.get("question"), "question")
    context = filled_text(fields.get("context"), "context")
    answers = _answers(fields)
    if answers is None:
        return TaskRow("question", question, [context], None)
    if not answers:
        return TaskRow("question", question, [context], [])
    first_text, given_start = answers[0]
    span = _find_answer(context, first_text, given_start)
    return TaskRow("question", question, [context], [text for text, _ in answers], span)


# A shape's first task is the one that `inspect` assumes.
SHAPES = [
    LabelledShape("pair", _pair, ("text_a", "text_b"), ("label", "score"), ("classification", "embedding")),
    LabelledShape("group", _group, ("query",), ("positives", "negatives", "documents"), ("reranker", "embedding")),
    LabelledShape("text", _text, ("text",), ("label", "score"), ("classification", "embedding")),
    LabelledShape(
        "question", _question, ("question", "context"), ("answers", "answer_start", "is_impossible"), ("span_qa",)
    ),
]


def _label(fields: Mapping[str, object], options: LabelOptions) -> Label:
    name = "score" if options.scored else "label"
    value = fields.get(name)
    if options.scored or options.task == "embedding":
        return None if is_blank(value) else as_number(value, name)
    if isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("[")):
        return [_label_name(item) for item in as_list(value, name)]
    if options.separator and value is not None:
        return [_label_name(part) for part in as_text(value, name).split(options.separator) if part.strip()]
    return None if is_blank(value) else _label_name(value)


def _label_name(value: object) -> str:
    """pandas turns the class 1 into 1.0 when its column has a gap."""
    text = unicodedata.normalize("NFC", filled_text(value, "label").strip())
    if text in SPREADSHEET_ERRORS:  # which a CSV file holds as text
        raise RowError(f"field 'label' is the spreadsheet error {text}")
    whole_part = text.removesuffix(".0")
    return whole_part if whole_part.removeprefix("-").isdecimal() else text


def _answers(fields: Mapping[str, object]) -> list[tuple[str, object]] | None:
    """Each answer's text and its start, if given. Empty if the question has none, and None if that is not known."""
    value = fields.get("answers")
    if str(fields.get("is_impossible")).lower() in ("true", "1") or value == []:
        return []
    if is_blank(value):
        return None
    if isinstance(value, str) and value.replace(" ", "").startswith(("[{", '{"', "{'", '["', "[]")):
        value = as_structure(value, "answers")
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # as Hugging Face stores them
        texts = value["text"]
        starts = as_list(value.get("answer_start") or [], "answer_start")[: len(texts)]
        return [(filled_text(text, "answers"), start) for text, start in zip_longest(texts, starts)]
    answers = []
    for answer in value if isinstance(value, list) else [value]:
        if isinstance(answer, dict):
            answers.append((filled_text(answer.get("text"), "answers"), answer.get("answer_start")))
        else:
            answers.append((filled_text(answer, "answers"), fields.get("answer_start")))
    return answers


def _find_answer(context: str, text: str, given_start: object) -> tuple[int, int]:
    """The answer's characters: at the given start, or else where it first occurs."""
    start = context.find(text) if is_blank(given_start) else int(as_number(given_start, "answer_start"))
    if start < 0 or not context.startswith(text, start):
        where = "" if is_blank(given_start) else f" at character {start}"
        raise RowError(f"the answer {text[:60]!r} is not in the context{where}")
    return start, start + len(text)
