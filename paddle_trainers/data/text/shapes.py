"""The shapes of a language model's data. Each declares its fields, and converts one row to a `Conversation`.

To add a shape, write its converter and put it into SHAPES. reading.py does what all shapes share.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from paddle_trainers.data.io.cells import SpelledTurns
from paddle_trainers.data.io.fields import as_list, as_text, is_blank
from paddle_trainers.data.io.records import RowError, kind_of
from paddle_trainers.data.text.conversation import Conversation, from_rounds
from paddle_trainers.data.text.turns import read_turns, role_of
from paddle_trainers.data.tokenizer.messages import Message

# Fields that reading.py adds to the conversation of any shape that lists them.
EXTRAS = ("system", "tools", "references", "label", "chat_template_kwargs")


@dataclass
class RowFields:
    """One row of a file, by the names of a shape's fields. Errors name the file's own columns."""

    values: Mapping[str, object]
    columns: Mapping[str, str]
    target_optional: bool
    predict: bool
    turn_flags: Mapping[str, bool]
    remarks: set[str] = field(default_factory=set)
    """What the row holds that is not read. Each follows "in 3 rows, " in a notice."""

    def get(self, name: str) -> object:
        return self.values.get(self.columns[name])

    def has(self, name: str) -> bool:
        return not is_blank(self.get(name))

    def text(self, name: str) -> str:
        return as_text(self.get(name), self.columns[name])

    def target(self, name: str) -> str:
        """As `text`, but empty where the row has none and needs none."""
        return "" if self.target_optional and not self.has(name) else self.text(name)

    def turns(self, value: object, name: str) -> list[Message]:
        return read_turns(value, self.columns[name], self.turn_flags, self.remarks)


@dataclass(frozen=True)
class TextShape:
    """A file has this shape if it has the `inputs` and the `target`. `convert` raises RowError for a bad row."""

    name: str
    convert: Callable[[RowFields], Conversation]
    inputs: tuple[str, ...]
    target: str | None = None
    optional: tuple[str, ...] = EXTRAS
    needs_separator: bool = False
    """Whether nothing would part a prompt from its answer, unless a chat template or prompt_template does."""
    secondary: bool = False
    """Whether its columns are also common beside those of other shapes, which then win."""

    @property
    def required(self) -> tuple[str, ...]:
        return (*self.inputs, self.target) if self.target else self.inputs

    @property
    def fields(self) -> set[str]:
        return {*self.required, *self.optional}


def _src_tgt(row: RowFields) -> Conversation:
    return _prompts_and_targets(row, "src", "tgt")


def _prompt_completion(row: RowFields) -> Conversation:
    return _prompts_and_targets(row, "prompt", "completion")


def _alpaca(row: RowFields) -> Conversation:
    return with_input_and_history(row, _prompts_and_targets(row, "instruction", "output"))


def _dolly(row: RowFields) -> Conversation:
    return with_input_and_history(row, _prompts_and_targets(row, "instruction", "response"))


def _question_answer(row: RowFields) -> Conversation:
    return with_input_and_history(row, _prompts_and_targets(row, "question", "answer"))


def _advertise_gen(row: RowFields) -> Conversation:
    return _prompts_and_targets(row, "content", "summary")


def with_input_and_history(row: RowFields, conversation: Conversation) -> Conversation:
    if not conversation.pair:
        return conversation
    if row.has("input"):
        last_prompt = conversation.messages[-2]
        last_prompt["content"] += "\n\n" + row.text("input")
    if row.has("history"):
        earlier = from_rounds(_history(row.get("history"), row.columns["history"]))
        conversation.messages = earlier.messages + conversation.messages
    return conversation


def _sharegpt(row: RowFields) -> Conversation:
    return Conversation(row.turns(row.get("conversations"), "conversations"))


def _messages(row: RowFields) -> Conversation:
    return Conversation(row.turns(row.get("messages"), "messages"))


def _text(row: RowFields) -> Conversation:
    return Conversation(text=row.text("text"))


# Many files have a `text` column beside others, so this shape is taken only when no other fits.
TEXT = TextShape("text", _text, ("text",), optional=())
_WITH_INPUT = ("input", "history", *EXTRAS)
SHAPES = [
    TextShape("src/tgt", _src_tgt, ("src",), "tgt", optional=("context", "is_system", *EXTRAS)),
    TextShape("prompt/completion", _prompt_completion, ("prompt",), "completion"),
    TextShape("Alpaca", _alpaca, ("instruction",), "output", _WITH_INPUT, needs_separator=True),
    TextShape("Dolly", _dolly, ("instruction",), "response", _WITH_INPUT, needs_separator=True, secondary=True),
    TextShape(
        "question/answer", _question_answer, ("question",), "answer", _WITH_INPUT, needs_separator=True, secondary=True
    ),
    TextShape("AdvertiseGen", _advertise_gen, ("content",), "summary", needs_separator=True, secondary=True),
    TextShape("ShareGPT", _sharegpt, ("conversations",)),
    TextShape("messages", _messages, ("messages",), optional=("functions", *EXTRAS)),
    TEXT,
]


def _prompts_and_targets(row: RowFields, prompt_field: str, target_field: str) -> Conversation:
    """Two fields that hold two texts, two equally long lists of texts, or turns with roles."""
    source = row.columns[prompt_field]
    target = row.columns[target_field]
    prompts, targets = _turns_or_texts(row.get(prompt_field), row.get(target_field))
    if row.target_optional and is_blank(targets):
        targets = [""] if isinstance(prompts, list) else ""
    if isinstance(prompts, list) and isinstance(prompts[0], dict):
        answers = _as_answer_turns(targets, target)
        return Conversation(row.turns(prompts, prompt_field) + row.turns(answers, target_field))

    lists = [value for value in (prompts, targets) if isinstance(value, list)]
    if len(lists) == 1 and len(lists[0]) != 1 and targets is not None:
        raise RowError(
            f"field {source!r} is {kind_of(prompts)} and field {target!r} is {kind_of(targets)}; "
            "give two texts, or two equally long lists of turns"
        )
    prompt_texts = _as_texts(prompts, source)
    target_texts = _as_texts(targets, target)
    if row.predict and len(target_texts) == len(prompt_texts) - 1:
        target_texts.append("")
    if len(prompt_texts) != len(target_texts):
        raise RowError(f"field {source!r} has {len(prompt_texts)} turns and field {target!r} has {len(target_texts)}")
    if is_blank(prompt_texts[-1]):
        raise RowError(f"field {source!r} is empty")
    return from_rounds(zip(prompt_texts, target_texts, strict=True))


def _turns_or_texts(prompt: object, target: object) -> tuple[object, object]:
    """A cell that spells turns may be a text about them. They are the row's own only if they ask for an answer."""
    if isinstance(prompt, SpelledTurns) and role_of(prompt[-1]) not in ("user", "tool"):
        prompt = prompt.text
    if isinstance(target, SpelledTurns) and not (isinstance(prompt, list) and role_of(target[0]) == "assistant"):
        target = target.text
    return prompt, target


def _as_texts(value: object, name: str) -> list[str]:
    if isinstance(value, list):
        return [as_text(item, name) for item in value]
    return [as_text(value, name)]


def _as_answer_turns(value: object, name: str) -> list[object]:
    if value == [""]:
        return [{"role": "assistant", "content": ""}]
    if isinstance(value, list):
        return value
    return [{"role": "assistant", "content": as_text(value, name)}]


def _history(value: object, name: str) -> list[tuple[str, str]]:
    rounds = [item if isinstance(item, list) else [] for item in as_list(value, name)]
    if any(len(pair) != 2 for pair in rounds):
        raise RowError(f"field {name!r} must be a list of [instruction, answer] pairs")
    return [(as_text(prompt, name), as_text(answer, name)) for prompt, answer in rounds]
