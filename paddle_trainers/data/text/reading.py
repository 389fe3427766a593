"""Files to conversations: which shape a file's columns have, and what the rows of all shapes have in common."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from paddle_trainers.config.data import PLAIN_PROMPT, DataSettings
from paddle_trainers.data.io.fields import as_references, as_text, is_blank
from paddle_trainers.data.io.files import PLAIN_TEXT, read_records
from paddle_trainers.data.io.records import BadRows, RowError, column_name, quoted, read_options
from paddle_trainers.data.reading import SAMPLE_ROWS, SplitReader
from paddle_trainers.data.text.conversation import Conversation, prompt_only
from paddle_trainers.data.text.shapes import SHAPES, TEXT, RowFields, TextShape
from paddle_trainers.data.text.turns import read_tools
from paddle_trainers.data.tokenizer.messages import Message, is_trained
from paddle_trainers.errors import UserError, nearest

MAX_TURNS = 1000
# Beside `text`, any column but these may be what the user wants predicted.
_METADATA = {"id", "idx", "index", "url", "meta", "metadata", "source", "timestamp", "date", "language", "lang"}


class ConversationReader(SplitReader[Conversation]):
    def open(self, path: Path) -> "ConversationFile":
        return ConversationFile(path, self.settings, self.bad, predict=self.files.predict)


class ConversationFile:
    """A data file as (place, conversation) pairs, to be iterated once. Rows that say nothing usable go to `bad`.

    With `predict`, rows need no target. With `text_is_prompt`, plain text is a prompt a line, not a document a line.
    """

    def __init__(
        self, path: Path, settings: DataSettings, bad: BadRows, *, predict: bool = False, text_is_prompt: bool = False
    ) -> None:
        self._settings = settings
        self._bad = bad
        self._predict = predict
        self._text_is_prompt = text_is_prompt
        self._target_optional = predict or settings.autoregressive
        self._mapped = _checked_mapping(settings.columns or {})

        known_columns = [*_all_fields(), *self._mapped.values()]
        column_types = _sample_columns(path, known_columns, settings)
        self._records = read_records(path, known_columns, read_options(settings), bad)
        if self._records.format == PLAIN_TEXT and text_is_prompt:
            self._mapped = {}
        self._columns = {name: self._column_of(name) for name in _all_fields()}
        self.shape = self._detect_shape(path, list(column_types))
        self.description = self._describe(column_types)

    def __iter__(self) -> Iterator[tuple[str, Conversation]]:
        for record in self._records:
            try:
                conversation = self._read(record.fields)
            except RowError as error:
                self._bad.add(record.where, error)
            else:
                yield record.where, conversation

    def _column_of(self, name: str) -> str:
        """The file's column for a field. A column that is mapped to another field is not found by its own name."""
        if name in self._mapped:
            return self._mapped[name]
        return "" if name in self._mapped.values() else name

    def _detect_shape(self, path: Path, present: Sequence[str]) -> TextShape:
        found = self._fitting_shapes(present)
        listing = f"Its columns are {quoted(present)}."
        for name, column in self._mapped.items():
            may_be_absent = self._target_optional and any(name == shape.target for shape in found)
            if column not in present and not may_be_absent:
                raise UserError(f"{path} has no column {column!r} for {name}.{nearest(column, present)} {listing}")
        if len(found) == 1:
            return found[0]
        problem = f"fits several shapes ({', '.join(shape.name for shape in found)})" if found else "has no known shape"
        known = ", ".join(" and ".join(shape.required) for shape in SHAPES)
        raise UserError(
            f"{path} {problem}. {listing} Say which to use with the setting "
            'columns, as {"src": "PROMPT COLUMN", "tgt": "TARGET COLUMN"}, {"messages": ...} or {"text": ...}. '
            f"Found by name: {known}."
        )

    def _fitting_shapes(self, present: Sequence[str]) -> list[TextShape]:
        def has_all(names: Sequence[str]) -> bool:
            return all(self._columns[name] in present for name in names)

        allowed = [shape for shape in SHAPES if shape.fields >= self._mapped.keys()]
        with_prompts = [shape for shape in allowed if shape is not TEXT and has_all(shape.inputs)]
        with_targets = [shape for shape in with_prompts if has_all(shape.required)]
        if with_targets:
            return with_targets
        if with_prompts and self._target_optional:
            return with_prompts
        text_was_asked_for = self._settings.autoregressive or self._text_is_prompt or "text" in self._mapped
        text_stands_alone = set(present) <= {"text", *_METADATA}
        if TEXT in allowed and has_all(TEXT.inputs) and (text_was_asked_for or text_stands_alone):
            return [TEXT]
        return []

    def _describe(self, column_types: Mapping[str, type]) -> str:
        used = {self._mapped.get(name, name) for name in self.shape.fields}
        context = self._columns["context"]
        if "context" in self.shape.optional and column_types.get(context) is not dict:
            used.discard(context)
        unused = [name for name in column_types if name not in used]
        description = f"{self._records.description}, shape {self.shape.name}"
        return f"{description}, unused columns {quoted(unused, 8)}" if unused else description

    def _read(self, values: Mapping[str, object]) -> Conversation:
        row = RowFields(values, self._columns, self._target_optional, self._predict)
        for name in self.shape.inputs:
            if not row.has(name):
                state = "missing or null" if row.get(name) is None else "empty"
                raise RowError(f"field {self._columns[name]!r} is {state}")
        conversation = self.shape.convert(row)
        if conversation.text is not None:
            return prompt_only(conversation.text) if self._text_is_prompt else conversation
        return self._completed(conversation, self._extras(row))

    def _extras(self, row: RowFields) -> dict[str, object]:
        """The optional fields that the row fills. An object in `context` is PaddleNLP's place for a system text."""
        extras = {name: row.get(name) for name in self.shape.optional if self._columns[name] in row.values}
        extras = {name: value for name, value in extras.items() if not is_blank(value)}
        context = extras.get("context")
        return {**context, **extras} if isinstance(context, dict) else extras

    def _completed(self, converted: Conversation, extras: Mapping[str, object]) -> Conversation:
        """The conversation with its system text, tools and references, once it has been checked."""
        messages = converted.messages
        if not is_blank(extras.get("system")):
            system = {"role": "system", "content": as_text(extras["system"], self._columns["system"])}
            if messages[:1] != [system]:
                messages = [system, *messages]
        tools = converted.tools or read_tools(extras.get("tools", extras.get("functions")), self._columns["tools"])
        if messages and _is_empty_answer(messages[-1]):
            messages.pop()
        _check_turns(messages, self._columns[self.shape.inputs[0]])

        pair = converted.pair and not tools and len(messages) <= 2 and messages[0]["role"] == "user"
        if pair and len(messages) == 1 and self._settings.autoregressive and not self._text_is_prompt:
            return Conversation(text=messages[0]["content"])
        lacks_separator = self.shape.needs_separator and self._settings.prompt_template == PLAIN_PROMPT
        references = converted.references or as_references(extras.get("references"), self._columns["references"])
        return Conversation(messages, tools, references, pair=pair, needs_template=not pair or lacks_separator)


def _all_fields() -> list[str]:
    return sorted({name for shape in SHAPES for name in shape.fields})


def _checked_mapping(columns: Mapping[str, str]) -> dict[str, str]:
    """The setting `columns`, with the columns' names in the form in which they are compared."""
    fields = _all_fields()
    for name, column in columns.items():
        if name not in fields or not isinstance(column, str):
            suggestion = "" if name in fields else nearest(name, fields)
            raise UserError(
                f'columns maps our fields to the names of your columns, as {{"src": "question"}}, and '
                f"{name!r}: {column!r} does not.{suggestion} The fields are {', '.join(fields)}."
            )
    if not any(shape.fields >= columns.keys() for shape in SHAPES):
        raise UserError(f"columns mixes fields of different shapes: {quoted(columns)}. Use src and tgt, for example.")
    return {name: column_name(column) for name, column in columns.items()}


def _sample_columns(path: Path, known_columns: Sequence[str], settings: DataSettings) -> dict[str, type]:
    """The columns that the first rows have, each with the type of its values."""
    unreadable = BadRows()
    sample = islice(read_records(path, known_columns, read_options(settings), unreadable), SAMPLE_ROWS)
    column_types = {name: type(value) for record in sample for name, value in record.fields.items()}
    if not column_types:
        unreadable.refuse()
        raise UserError(f"{path} has no rows.")
    return column_types


def _is_empty_answer(turn: Message) -> bool:
    return is_trained(turn) and is_blank(turn["content"]) and "tool_calls" not in turn


def _check_turns(messages: Sequence[Message], column: str) -> None:
    if len(messages) > MAX_TURNS:
        raise RowError(f"field {column!r} has {len(messages):,} turns, above the limit of {MAX_TURNS:,}")
    if not messages or (len(messages) == 1 and messages[0]["role"] == "assistant"):
        raise RowError(f"field {column!r} has no turn before the answer")
