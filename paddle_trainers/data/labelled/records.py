"""Records to the rows of classification, reranking, embedding and span QA."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.io.fields import as_list, as_references, as_structure, as_text, is_blank
from paddle_trainers.data.io.files import PLAIN_TEXT, read_records
from paddle_trainers.data.io.records import BadRows, RowError, column_name, kind_of, named_fields, quoted, read_options
from paddle_trainers.errors import UserError, nearest

_SAMPLE_ROWS = 100
# The fields by which each shape is known, then its others.
SHAPES = {
    "pair": (("text_a", "text_b"), ("label", "score")),
    "text": (("text",), ("label", "score")),
    "group": (("query",), ("positives", "negatives", "documents")),
    "question": (("question", "context"), ("answers", "answer_start", "is_impossible")),
}
TASK_SHAPES = {
    "classification": ("pair", "text"),
    "reranker": ("group",),
    "embedding": ("pair", "group", "text"),
    "span_qa": ("question",),
}
_ALSO_CALLED = {
    "text_a": ("sentence1",),
    "text_b": ("sentence2",),
    "text": ("sentence",),
    "label": ("labels",),
    "query": ("anchor",),
    "positives": ("positive", "pos"),
    "negatives": ("negative", "neg"),
    "answers": ("answer",),
}


@dataclass
class TaskRow:
    """`others` is a pair's second text, a query's documents (positives first), or a question's context."""

    shape: str
    first: str
    others: list[str]
    label: Any  # None, a name, a list of names, a number, a query's count of positives, or a question's answers
    shown: dict[str, Any]  # what a prediction repeats of the row
    answer: tuple[int, int] | None = None  # the first answer's characters


def as_number(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e18:
        shown = repr(value[:60]) if isinstance(value, str) else value if isinstance(value, float) else kind_of(value)
        raise RowError(f"field {name!r} must be a finite number, not {shown}")
    return number


def _filled(value: Any, name: str) -> str:
    if not (text := as_text(value, name)).strip():
        raise RowError(f"field {name!r} is empty")
    return text


def _label_name(value: Any) -> str:
    """pandas turns the class 1 into 1.0 when its column has a gap."""
    text = _filled(value, "label").strip()
    return text[:-2] if text.endswith(".0") and text[:-2].removeprefix("-").isdecimal() else text


def _answers(fields: Mapping[str, Any]) -> list[tuple[str, Any]] | None:
    """Each answer's text and its start, if given. Empty if the question has none, and None if that is not known."""
    value = fields.get("answers")
    if str(fields.get("is_impossible")).lower() in ("true", "1") or value == []:
        return []
    if is_blank(value):
        return None
    if isinstance(value, str) and value.replace(" ", "").startswith(("[{", '{"', "{'", '["', "[]")):
        value = as_structure(value, "answers")
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # as Hugging Face stores them
        starts = chain(as_list(value.get("answer_start") or [], "answer_start"), [None] * len(value["text"]))
        value = [{"text": text, "answer_start": start} for text, start in zip(value["text"], starts, strict=False)]
    given = [
        x if isinstance(x, dict) else {**fields, "text": x} for x in (value if isinstance(value, list) else [value])
    ]
    return [(_filled(answer.get("text"), "answers"), answer.get("answer_start")) for answer in given]


def _question(fields: Mapping[str, Any]) -> TaskRow:
    question, context = (_filled(fields.get(name), name) for name in ("question", "context"))
    if not (answers := _answers(fields)):
        return TaskRow("question", question, [context], answers, {"question": question})
    text, given = answers[0]
    start = context.find(text) if is_blank(given) else int(as_number(given, "answer_start"))
    if start < 0 or not context.startswith(text, start):
        where = "" if is_blank(given) else f" at character {start}"
        raise RowError(f"the answer {text[:60]!r} is not in the context{where}")
    texts = [text for text, _ in answers]
    return TaskRow("question", question, [context], texts, {"question": question}, (start, start + len(text)))


def _group(fields: Mapping[str, Any]) -> TaskRow:
    query = _filled(fields.get("query"), "query")
    positives, negatives, unjudged = (
        [_filled(text, name) for text in as_references(fields.get(name), name) or ()] for name in SHAPES["group"][1]
    )
    if unjudged and positives + negatives:
        raise RowError("it has documents beside positives or negatives, and must have one or the other")
    if not (documents := positives + negatives + unjudged):
        raise RowError("it has no positives, negatives or documents")
    return TaskRow("group", query, documents, len(positives) or None, {"query": query, "documents": documents})


def _flattened(fields: dict[str, Any], shared: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A SQuAD file nests questions in paragraphs, and those in articles. Any other row comes as it is."""
    level = next((name for name in ("data", "paragraphs", "qas") if isinstance(fields.get(name), list)), None)
    if level is None:
        yield {**shared, **fields}
        return
    for item in fields[level]:
        yield from _flattened(named_fields(item), {"context": fields["context"]} if "context" in fields else shared)


class TaskFile:
    """A data file as (place, row) pairs, to be iterated once. Rows that say nothing usable go to `bad`."""

    def __init__(self, path: Path, task: str, settings: DataSettings, separator: str | None, bad: BadRows) -> None:
        self._task, self._separator, self._bad = task, separator, bad
        names = list(dict.fromkeys(name for shape in TASK_SHAPES[task] for part in SHAPES[shape] for name in part))
        mapped = {name: column_name(column) for name, column in (settings.columns or {}).items()}
        if unknown := [name for name in mapped if name not in names]:
            raise UserError(
                f"columns maps our fields to the names of your columns, and {unknown[0]!r} is no field of {task}."
                f"{nearest(unknown[0], names)} The fields are {', '.join(names)}."
            )
        spellings = {name: (mapped[name],) if name in mapped else (name, *_ALSO_CALLED.get(name, ())) for name in names}
        records = read_records(path, [*chain(*spellings.values())], read_options(settings), bad)
        rows = self._flat(records)
        sample = list(islice(rows, _SAMPLE_ROWS))
        if not (present := list(dict.fromkeys(name for _, fields in sample for name in fields))):
            bad.refuse()
            raise UserError(f"{path} has no rows.")
        if records.format == PLAIN_TEXT:
            spellings["text"] = ("text",)
        found = {name: next((x for x in known if x in present), None) for name, known in spellings.items()}
        shapes = [shape for shape in TASK_SHAPES[task] if all(found[name] for name in SHAPES[shape][0])]
        if not shapes:
            wanted = ", or ".join(" and ".join(SHAPES[shape][0]) for shape in TASK_SHAPES[task])
            raise UserError(
                f"{path} has the fields {quoted(present)}, and {task} needs {wanted}. Rename them, or say which is "
                f'which, as columns={{"{SHAPES[TASK_SHAPES[task][-1]][0][0]}": ...}}.'
            )
        self.shape = next((shape for shape in shapes if mapped.keys() & SHAPES[shape][0]), shapes[0])
        self._rows, self._columns = (
            chain(sample, rows),
            {name: found[name] or name for name in chain(*SHAPES[self.shape])},
        )
        if found.get("label") and found.get("score"):
            del self._columns["label" if "score" in mapped or task == "embedding" else "score"]
        self.scored = bool(found.get("score")) and "score" in self._columns
        unused = [name for name in present if name not in (*self._columns.values(), "id")]
        self.description = records.description + (f", unused columns {quoted(unused, 8)}" if unused else "")

    def _flat(self, records: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        for record in records:
            try:
                rows = list(_flattened(record.fields, {})) if self._task == "span_qa" else [record.fields]
            except RowError as error:
                self._bad.add(record.where, error)
                continue
            for number, fields in enumerate(rows, 1):
                yield record.where + (f", question {number}" if rows[1:] else ""), fields

    def __iter__(self) -> Iterator[tuple[str, TaskRow]]:
        readers: dict[str, Callable[[Mapping[str, Any]], TaskRow]] = {"group": _group, "question": _question}
        for where, fields in self._rows:
            try:
                own = {name: fields[column] for name, column in self._columns.items() if column in fields}
                row = readers.get(self.shape, self._texts)(own)
                if not is_blank(name := fields.get("id")):
                    row.shown = {"id": name if type(name) is int else as_text(name, "id"), **row.shown}
            except RowError as error:
                self._bad.add(where, error)
            else:
                yield where, row

    def _texts(self, fields: Mapping[str, Any]) -> TaskRow:
        shown = {name: _filled(fields.get(name), name) for name in SHAPES[self.shape][0]}
        first, *others = shown.values()
        return TaskRow(self.shape, first, others, self._label(fields), shown)

    def _label(self, fields: Mapping[str, Any]) -> Any:
        name = "score" if self.scored else "label"
        value = fields.get(name)
        if self.scored or self._task == "embedding":
            unlabelled = is_blank(value) or (self._task, self.shape) == ("embedding", "text")
            return None if unlabelled else as_number(value, name)
        if isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("[")):
            return [_label_name(item) for item in as_list(value, name)]
        if self._separator and value is not None:
            return [_label_name(part) for part in as_text(value, name).split(self._separator) if part.strip()]
        return None if is_blank(value) else _label_name(value)
