"""The common record of classification, reranking, embedding and span QA, which every shape is converted to."""

from dataclasses import dataclass
from typing import Literal

# What a row consists of, whichever shape it came in: one text, two texts, a query with documents, or a question.
Form = Literal["text", "pair", "group", "question"]
# A class's name or several, a score, a query's count of positives, or a question's answers. None where it is unknown.
Label = str | list[str] | float | None


@dataclass
class TaskRow:
    """`others` is a pair's second text, a query's documents (positives first), or a question's context."""

    form: Form
    first: str
    others: list[str]
    label: Label
    answer: tuple[int, int] | None = None  # the first answer's characters
    id: str | int | None = None

    @property
    def has_target(self) -> bool:
        return self.label is not None

    @property
    def characters(self) -> int:
        return len(self.first) + sum(len(text) for text in self.others)

    def shown(self) -> dict[str, object]:
        """What a prediction repeats of the row."""
        shown: dict[str, object] = {} if self.id is None else {"id": self.id}
        if self.form == "text":
            return {**shown, "text": self.first}
        if self.form == "pair":
            return {**shown, "text_a": self.first, "text_b": self.others[0]}
        if self.form == "group":
            return {**shown, "query": self.first, "documents": self.others}
        return {**shown, "question": self.first}

    def to_json(self) -> dict[str, object]:
        row = self.shown()
        if self.form == "question":
            row["context"] = self.others[0]
            if isinstance(self.label, list):
                answers: list[dict[str, object]] = [{"text": text} for text in self.label]
                if self.answer:
                    answers[0]["answer_start"] = self.answer[0]
                row["answers"] = answers
        elif self.form == "group" and isinstance(self.label, int):
            del row["documents"]
            row["positives"] = self.others[: self.label]
            row["negatives"] = self.others[self.label :]
        elif self.label is not None:
            row["score" if isinstance(self.label, float) else "label"] = self.label
        return row
