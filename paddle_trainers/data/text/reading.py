"""Files to conversations: which shape a file's columns have, and what the rows of all shapes have in common."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from paddle_trainers.config.data import PLAIN_PROMPT, DataSettings
from paddle_trainers.data.io.fields import as_references, as_text, is_blank
from paddle_trainers.data.io.files import PLAIN_TEXT, read_records
from paddle_trainers.data.io.records import BadRows, RowError, column_name, counted, quoted, read_options
from paddle_trainers.data.reading import SAMPLE_ROWS, SplitFiles, SplitReader
from paddle_trainers.data.text import flags
from paddle_trainers.data.text.conversation import Conversation, prompt_only
from paddle_trainers.data.text.shapes import SHAPES, TEXT, RowFields, TextShape
from paddle_trainers.data.text.turns import read_tools, read_variables
from paddle_trainers.data.text.unread import unread_notices
from paddle_trainers.data.tokenizer.messages import Message, is_trained
from paddle_trainers.data.tokenizer.thoughts import thought_field
from paddle_trainers.errors import UserError, nearest

MAX_TURNS = 1000
# Beside `text`, any column but these may be what the user wants predicted.
_METADATA = {"id", "idx", "index", "url", "meta", "metadata", "source", "timestamp", "date", "language", "lang"}


Samples = Mapping[str, Sequence[object]]  # the first values of each column


class UnknownShape(UserError):
    """No shape fits the columns of the file at `path`, which was read with `settings`."""

    path: Path
    settings: DataSettings


class ConversationReader(SplitReader[Conversation]):
    def __init__(self, files: SplitFiles, settings: DataSettings) -> None:
        super().__init__(files, settings)
        self._opened: dict[Path, ConversationFile] = {}

    def open(self, path: Path) -> "ConversationFile":
        self._opened[path] = self._open(path)
        return self._opened[path]

    def _open(self, path: Path) -> "ConversationFile":
        return ConversationFile(path, self.settings, self.bad, predict=self.files.predict)

    @property
    def notices(self) -> list[str]:
        """After a pass: what the user should know of the files' columns and rows."""
        files = self._opened.values()
        notices = dict.fromkeys(text for file in files for text in file.notices)
        remarks = sum((file.remarks for file in files), Counter[str]())
        return [*notices, *(f"in {counted(rows, 'row')}, {text}" for text, rows in sorted(remarks.items()))]


class ConversationFile:
    """A data file as (place, conversation) pairs, to be iterated once. Rows that say nothing usable go to `bad`.

    With `predict`, rows need no target. With `text_is_prompt`, plain text is a prompt a line, not a document a line.
    """

    shapes: Sequence[TextShape] = SHAPES
    column_examples = '{"src": "PROMPT COLUMN", "tgt": "TARGET COLUMN"}, {"messages": ...} or {"text": ...}'
    turn_flags: Mapping[str, bool] = flags.TURN_FLAGS
    mark_columns: Sequence[str] = flags.MARK_COLUMNS

    def __init__(
        self, path: Path, settings: DataSettings, bad: BadRows, *, predict: bool = False, text_is_prompt: bool = False
    ) -> None:
        self._settings = settings
        self._bad = bad
        self._predict = predict
        self._text_is_prompt = text_is_prompt
        self._target_optional = predict or settings.autoregressive
        self._mapped = _checked_mapping(settings.columns or {}, self.shapes)

        known_columns = [*_all_fields(self.shapes), *self._mapped.values()]
        samples = _sample_columns(path, known_columns, settings)
        self._records = read_records(path, known_columns, read_options(settings), bad)
        if self._records.format == PLAIN_TEXT and text_is_prompt:
            self._mapped = {}
        self._columns = {name: self._column_of(name) for name in _all_fields([*SHAPES, *self.shapes])}
        self._columns |= self._stand_in_columns(samples)
        self.shape = self._detect_shape(path, list(samples))
        self._marks = self._find_marks(samples)
        self.unused = self._unused_columns(samples)
        self.description = f"{self._records.description}, shape {self.shape.name}"
        if self.unused:
            self.description += f", unused columns {quoted(self.unused, 8)}"
        self._unread = [] if self.shape is TEXT else unread_notices({name: samples[name] for name in self.unused})
        self.remarks: Counter[str] = Counter()

    @property
    def notices(self) -> list[str]:
        return self._unread + self._marks.notices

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

    def _stand_in_columns(self, samples: Samples) -> dict[str, str]:
        """Dolly's `context` is what Alpaca calls `input`. Beside Alpaca's own columns it may be anything."""
        is_alpaca = any(name in samples or name in self._mapped for name in ("input", "output"))
        if is_alpaca or self._columns["context"] != "context" or "context" not in samples:
            return {}
        holds_text = not any(type(value) in (dict, list) for value in samples["context"])
        return {"input": "context"} if holds_text else {}

    def _find_marks(self, samples: Samples) -> flags.MarkColumns:
        is_turned_off = self._mapped.get("label") == ""
        if is_turned_off or self.shape is TEXT:
            return flags.MarkColumns([], samples)
        names = [name for name in self.mark_columns if name not in self._mapped.values()]
        return flags.MarkColumns(names, samples, chosen=self._columns["label"] if "label" in self._mapped else "")

    def _detect_shape(self, path: Path, present: Sequence[str]) -> TextShape:
        found = self._fitting_shapes(present)
        listing = f"Its columns are {quoted(present)}."
        for name, column in self._mapped.items():
            is_turned_off = name == "label" and not column
            may_be_absent = is_turned_off or (self._target_optional and any(name == shape.target for shape in found))
            if column not in present and not may_be_absent:
                order = f" columns maps our fields to the names of your columns, as {column}={name}."
                advice = order if name in present and column in self._columns else nearest(column, present)
                raise UserError(f"{path} has no column {column!r} for {name}.{advice} {listing}")
        if len(found) == 1:
            return found[0]
        problem = f"fits several shapes ({', '.join(shape.name for shape in found)})" if found else "has no known shape"
        known = ", ".join(" and ".join(shape.required) for shape in self.shapes)
        has_pairs = {"chosen", "sort"}.intersection(present) and self.shapes is SHAPES
        hint = " For preferences, set task=dpo or task=kto." if has_pairs else ""
        if "input_ids" in present:
            hint = " Rows that are already tokenised go to a trainer, such as LlamaTrainer."
        message = (
            f"{path} {problem}. {listing} Say which to use with the setting columns, as {self.column_examples}. "
            f"Found by name: {known}.{hint}"
        )
        if found or hint:
            raise UserError(message)
        error = UnknownShape(message)
        error.path = path
        error.settings = self._settings
        raise error

    def _fitting_shapes(self, present: Sequence[str]) -> list[TextShape]:
        def has_all(names: Sequence[str]) -> bool:
            return all(self._columns[name] in present for name in names)

        allowed = [shape for shape in SHAPES if shape.fields >= self._mapped.keys()]
        with_prompts = [shape for shape in allowed if shape is not TEXT and has_all(shape.inputs)]
        primary = [shape for shape in with_prompts if not shape.secondary]
        text_was_asked_for = self._settings.autoregressive or self._text_is_prompt or "text" in self._mapped
        text_stands_alone = set(present) <= {"text", *_METADATA}
        is_text = TEXT in allowed and has_all(TEXT.inputs) and (text_was_asked_for or text_stands_alone)
        if primary and self._target_optional:  # it fits without its target, unless its prompts go with another
            with_prompts = [shape for shape in with_prompts if shape.inputs in [each.inputs for each in primary]]
        elif is_text:
            with_prompts = primary

        candidates = [shape for shape in with_prompts if has_all(shape.required)]
        if not candidates and self._target_optional:
            candidates = with_prompts
        if not candidates:
            return [TEXT] if is_text else []
        return [shape for shape in candidates if not shape.secondary] or candidates

    def _unused_columns(self, samples: Samples) -> list[str]:
        used = {self._columns[name] for name in self.shape.fields if name != "label" or name in self.shape.inputs}
        used.update(self._marks.used)
        context = self._columns["context"]
        if "context" in self.shape.optional and not any(isinstance(value, dict) for value in samples.get(context, ())):
            used.discard(context)
        return [name for name in samples if name not in used]

    def _read(self, values: Mapping[str, object]) -> Conversation:
        row = RowFields(values, self._columns, self._target_optional, self._predict, self.turn_flags)
        for name in self.shape.inputs:
            if not row.has(name):
                state = "missing or null" if row.get(name) is None else "empty"
                raise RowError(f"field {self._columns[name]!r} is {state}")
        conversation = self.shape.convert(row)
        if conversation.text is not None:
            return prompt_only(conversation.text) if self._text_is_prompt else conversation
        messages = conversation.messages
        self._marks.apply(values, messages, predict=self._predict)
        if self._predict and messages:
            messages[-1].pop("weight", None)  # Trained or not, the last answer is the reference, and no prompt's part.
        if "is_system" in self.shape.optional and row.has("is_system"):
            _apply_is_system(row, messages)
        conversation = self._completed(conversation, self._extras(row))
        self.remarks.update(row.remarks)
        return conversation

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
        variables = read_variables(extras.get("chat_template_kwargs"), self._columns["chat_template_kwargs"])
        needs_template = not pair or lacks_separator or bool(variables)
        return replace(
            converted,
            messages=messages,
            tools=tools,
            references=references,
            pair=pair,
            needs_template=needs_template,
            variables=variables,
        )


def _all_fields(shapes: Sequence[TextShape]) -> list[str]:
    return sorted({name for shape in shapes for name in shape.fields})


def _checked_mapping(columns: Mapping[str, str], shapes: Sequence[TextShape]) -> dict[str, str]:
    """The setting `columns`, with the columns' names in the form in which they are compared."""
    fields = _all_fields(shapes)
    for name, column in columns.items():
        if name not in fields or not isinstance(column, str):
            suggestion = "" if name in fields else nearest(name, fields)
            raise UserError(
                f'columns maps our fields to the names of your columns, as {{"src": "question"}}, and '
                f"{name!r}: {column!r} does not.{suggestion} The fields are {', '.join(fields)}."
            )
    if not any(shape.fields >= columns.keys() for shape in shapes):
        example = " and ".join(shapes[0].required)
        raise UserError(f"columns mixes fields of different shapes: {quoted(columns)}. Use {example}, for example.")
    return {name: column_name(column) for name, column in columns.items()}


def _sample_columns(path: Path, known_columns: Sequence[str], settings: DataSettings) -> Samples:
    unreadable = BadRows()
    samples: dict[str, list[object]] = {}
    for record in islice(read_records(path, known_columns, read_options(settings), unreadable), SAMPLE_ROWS):
        for name, value in record.fields.items():
            samples.setdefault(name, []).append(value)
    if not samples:
        unreadable.refuse()
        raise UserError(f"{path} has no rows.")
    return samples


def _apply_is_system(row: RowFields, messages: list[Message]) -> None:
    """With erniekit's `is_system`, the first prompt is the system text, and its answer only keeps the lists level."""
    column = row.columns["is_system"]
    if not flags.as_flag(row.get("is_system"), column) or messages[0]["role"] == "system":
        return
    if len(messages) <= 2:
        raise RowError(f"field {column!r} makes the first prompt a system text, and no other prompt follows it")
    system, filler = messages[:2]
    if filler["content"].strip():
        row.remarks.add(f"{column!r} makes the first prompt a system text, so the answer to it is left out")
    messages[:2] = [{"role": "system", "content": system["content"]}]


def _is_empty_answer(turn: Message) -> bool:
    return is_trained(turn) and is_blank(turn["content"]) and "tool_calls" not in turn and not thought_field(turn)


def _check_turns(messages: Sequence[Message], column: str) -> None:
    if len(messages) > MAX_TURNS:
        raise RowError(f"field {column!r} has {len(messages):,} turns, above the limit of {MAX_TURNS:,}")
    if not messages or (len(messages) == 1 and messages[0]["role"] == "assistant"):
        raise RowError(f"field {column!r} has no turn before the answer")
