"""Records to conversations: which shape a file's columns have, and what each row says."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from paddle_trainers.config.data import PLAIN_PROMPT, DataSettings
from paddle_trainers.data.io.fields import as_list, as_references, as_text, is_blank
from paddle_trainers.data.io.files import PLAIN_TEXT, read_records
from paddle_trainers.data.io.records import BadRows, Record, RowError, column_name, kind_of, quoted, read_options
from paddle_trainers.data.text.turns import MAX_TURNS, Message, is_trained, read_tools, read_turns
from paddle_trainers.errors import UserError, nearest

_SAMPLE_ROWS = 100
_EXTRAS = ("system", "tools", "references")
# Beside `text`, any other column may be what the user wants predicted.
_METADATA = {"id", "idx", "index", "url", "meta", "metadata", "source", "timestamp", "date", "language", "lang"}


@dataclass(frozen=True)
class Shape:
    name: str
    prompt: str
    target: str | None = None
    optional: tuple[str, ...] = _EXTRAS

    @property
    def fields(self) -> set[str]:
        return {self.prompt, self.target or self.prompt, *self.optional}


ALPACA = Shape("Alpaca", "instruction", "output", ("input", "history", *_EXTRAS))
TEXT = Shape("text", "text", optional=())
SHAPES = (
    Shape("src/tgt", "src", "tgt", ("context", *_EXTRAS)),
    Shape("prompt/completion", "prompt", "completion"),
    ALPACA,
    Shape("ShareGPT", "conversations"),
    Shape("messages", "messages", optional=("functions", *_EXTRAS)),
)
FIELDS = sorted({name for shape in (*SHAPES, TEXT) for name in shape.fields})


@dataclass
class Conversation:
    """One row of any shape: turns, or else a `text` of which every token is trained."""

    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    references: list[str] | None = None
    text: str | None = None
    pair: bool = False
    """Whether the file gave one prompt and at most one target, with no roles."""
    needs_template: bool = False

    @property
    def has_target(self) -> bool:
        return self.text is not None or any(map(is_trained, self.messages))

    def to_json(self) -> dict[str, Any]:
        """The row in a shape that reads back the same."""
        if self.text is not None:
            return {"text": self.text}
        row: dict[str, Any] = {"messages": self.messages, "tools": self.tools}
        if self.pair:
            row = {"src": self.messages[0]["content"], "tgt": self.messages[1]["content"] if self.has_target else ""}
        return {key: value for key, value in {**row, "references": self.references}.items() if value not in (None, [])}


def prompt_only(text: str) -> Conversation:
    return Conversation([{"role": "user", "content": text}], pair=True)


class ConversationFile:
    """A data file as (record, conversation) pairs, to be iterated once. Rows that say nothing usable go to `bad`.

    With `prompts`, rows need no target, and a line of plain text is a prompt unless `documents` is set too.
    """

    def __init__(
        self, path: Path, settings: DataSettings, bad: BadRows, *, prompts: bool = False, documents: bool = False
    ) -> None:
        self._settings, self._bad, self._prompts = settings, bad, prompts
        self._documents = documents or not prompts
        self._columns = _mapped_columns(settings.columns or {})
        read = partial(read_records, path, [*FIELDS, *self._columns.values()], read_options(settings))
        unreadable = BadRows()
        sample = islice(read(unreadable), _SAMPLE_ROWS)
        kinds = {name: type(value) for record in sample for name, value in record.fields.items()}
        present = list(kinds)
        if not present:
            unreadable.refuse()
            raise UserError(f"{path} has no rows.")
        records = self._records = read(bad)
        if records.format == PLAIN_TEXT and not self._documents:
            self._columns = {}
        self.shape = self._detect(path, present)
        used = {self._columns.get(name, name) for name in self.shape.fields}
        used -= {self._column("context")} if kinds.get(self._column("context")) is not dict else set()
        unused = [name for name in present if name not in used]
        self.description = f"{records.description}, shape {self.shape.name}"
        self.description += f", unused columns {quoted(unused, 8)}" if unused else ""

    def __iter__(self) -> Iterator[tuple[Record, Conversation]]:
        for record in self._records:
            try:
                conversation = self._read(record.fields)
            except RowError as error:
                self._bad.add(record.where, error)
            else:
                yield record, conversation

    def _detect(self, path: Path, present: Sequence[str]) -> Shape:
        def has(name: str | None) -> bool:
            return name is None or self._column(name) in present

        asked = [shape for shape in (*SHAPES, TEXT) if shape.fields >= set(self._columns)]
        found = [shape for shape in asked if shape is not TEXT and has(shape.prompt) and has(shape.target)]
        lenient = self._prompts or self._settings.autoregressive
        if not found and lenient:
            found = [shape for shape in asked if shape is not TEXT and has(shape.prompt)]
        only_text = self._settings.autoregressive or not self._documents or "text" in self._columns
        only_text = only_text or set(present) <= {"text", *_METADATA}
        if not found and TEXT in asked and has("text") and only_text:
            found = [TEXT]
        listing = f"Its columns are {quoted(present)}."
        for name, column in self._columns.items():
            if not has(name) and not (lenient and any(name == shape.target for shape in found)):
                raise UserError(f"{path} has no column {column!r} for {name}.{nearest(column, present)} {listing}")
        if len(found) == 1:
            return found[0]
        problem = f"fits several shapes ({', '.join(shape.name for shape in found)})" if found else "has no known shape"
        raise UserError(
            f"{path} {problem}. {listing} Say which to use with the setting "
            'columns, as {"src": "PROMPT COLUMN", "tgt": "TARGET COLUMN"}, {"messages": ...} or {"text": ...}. '
            "Found by name: src and tgt, prompt and completion, instruction and output, conversations, messages, text."
        )

    def _column(self, name: str) -> str:
        """The file's column for a field. A column that is mapped to another field is not found by its own name."""
        return self._columns.get(name, "" if name in self._columns.values() else name)

    def _read(self, fields: Mapping[str, Any]) -> Conversation:
        shape = self.shape
        source = self._column(shape.prompt)
        if is_blank(fields.get(source)):
            raise RowError(f"field {source!r} is {'missing or null' if fields.get(source) is None else 'empty'}")
        if shape is TEXT:
            text = as_text(fields[source], source)
            return Conversation(text=text) if self._documents else prompt_only(text)

        extra = {name: fields[column] for name in shape.optional if (column := self._column(name)) in fields}
        extra = {name: value for name, value in extra.items() if not is_blank(value)}
        if shape.target is None:
            messages, roles = read_turns(fields[source], source), True
        else:
            messages, roles = self._rounds(fields, source, self._column(shape.target), extra)
        if isinstance(extra.get("context"), dict):  # PaddleNLP's place for a system text.
            extra = {**extra["context"], **extra}
        if not is_blank(extra.get("system")):
            system = {"role": "system", "content": as_text(extra["system"], self._column("system"))}
            messages = messages if messages[:1] == [system] else [system, *messages]
        tools = read_tools(extra.get("tools", extra.get("functions")), self._column("tools"))

        if messages and is_trained(last := messages[-1]) and is_blank(last["content"]) and "tool_calls" not in last:
            messages.pop()
        if len(messages) > MAX_TURNS:
            raise RowError(f"field {source!r} has {len(messages):,} turns, above the limit of {MAX_TURNS:,}")
        if not messages or messages[0]["role"] == "assistant" and len(messages) == 1:
            raise RowError(f"field {source!r} has no turn before the answer")
        pair = not roles and not tools and len(messages) <= 2 and messages[0]["role"] == "user"
        if pair and len(messages) == 1 and self._settings.autoregressive and self._documents:
            return Conversation(text=messages[0]["content"])
        # Nothing would part an instruction from its answer, unless the user's prompt_template does.
        needs_template = not pair or (shape is ALPACA and self._settings.prompt_template == PLAIN_PROMPT)
        references = as_references(extra.get("references"), self._column("references"))
        return Conversation(messages, tools, references, pair=pair, needs_template=needs_template)

    def _rounds(
        self, fields: Mapping[str, Any], source: str, target: str, extra: Mapping[str, Any]
    ) -> tuple[list[Message], bool]:
        """The turns of a row that has prompts and targets in two fields, and whether they came with roles."""
        prompts, targets = fields[source], fields.get(target)
        if (self._prompts or self._settings.autoregressive) and is_blank(targets):
            targets = [""] if isinstance(prompts, list) else ""
        if isinstance(prompts, list) and isinstance(prompts[0], dict):
            if not isinstance(targets, list) or targets == [""]:
                targets = [{"role": "assistant", "content": "" if targets == [""] else as_text(targets, target)}]
            return read_turns(prompts, source) + read_turns(targets, target), True
        lists = [value for value in (prompts, targets) if isinstance(value, list)]
        if len(lists) == 1 and len(lists[0]) != 1 and targets is not None:
            raise RowError(
                f"field {source!r} is {kind_of(prompts)} and field {target!r} is {kind_of(targets)}; "
                "give two texts, or two equally long lists of turns"
            )
        prompts = [as_text(item, source) for item in (prompts if isinstance(prompts, list) else [prompts])]
        targets = [as_text(item, target) for item in (targets if isinstance(targets, list) else [targets])]
        if self._prompts and len(targets) == len(prompts) - 1:
            targets.append("")
        if len(prompts) != len(targets):
            raise RowError(f"field {source!r} has {len(prompts)} turns and field {target!r} has {len(targets)}")
        if is_blank(prompts[-1]):
            raise RowError(f"field {source!r} is empty")
        if "input" in extra:
            prompts[-1] += "\n\n" + as_text(extra["input"], self._column("input"))
        rounds = _history(extra["history"], self._column("history")) if "history" in extra else []
        messages = []
        for prompt, answer in [*rounds, *zip(prompts, targets, strict=True)]:
            messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return messages, False


def _history(value: Any, name: str) -> list[tuple[str, str]]:
    rounds = as_list(value, name)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise RowError(f"field {name!r} must be a list of [instruction, answer] pairs")
    return [(as_text(prompt, name), as_text(answer, name)) for prompt, answer in rounds]


def _mapped_columns(columns: Mapping[str, str]) -> dict[str, str]:
    for name, column in columns.items():
        if name not in FIELDS or not isinstance(column, str):
            raise UserError(
                f'columns maps our fields to the names of your columns, as {{"src": "question"}}, and '
                f"{name!r}: {column!r} does not.{'' if name in FIELDS else nearest(name, FIELDS)} "
                f"The fields are {', '.join(FIELDS)}."
            )
    if not any(shape.fields >= set(columns) for shape in (*SHAPES, TEXT)):
        raise UserError(f"columns mixes fields of different shapes: {quoted(columns)}. Use src and tgt, for example.")
    return {name: column_name(column) for name, column in columns.items()}
