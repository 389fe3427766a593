"""The common record of a language model's data, which every shape in shapes.py is converted to."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from paddle_trainers.data.tokenizer.messages import Message, Tools, is_trained


@dataclass
class Conversation:
    """One row of any shape: turns, or else a `text` of which every token is trained."""

    messages: list[Message] = field(default_factory=list)
    tools: Tools = field(default_factory=list)
    references: list[str] | None = None
    text: str | None = None
    pair: bool = False
    """Whether the file gave one prompt and at most one target, with no roles."""
    needs_template: bool = False
    variables: dict[str, object] = field(default_factory=dict)
    """The row's own `chat_template_kwargs`."""

    @property
    def has_target(self) -> bool:
        return self.text is not None or any(map(is_trained, self.messages))

    @property
    def characters(self) -> int:
        return len(self.text or "") + sum(len(turn["content"]) for turn in self.messages)

    def to_json(self) -> dict[str, object]:
        if self.text is not None:
            return {"text": self.text}
        row: dict[str, object]
        if self.pair:
            target = self.messages[1]["content"] if self.has_target else ""
            row = {"src": self.messages[0]["content"], "tgt": target}
        else:
            row = {"messages": self.messages, "tools": self.tools}
        row["references"] = self.references
        row["chat_template_kwargs"] = self.variables or None
        return {key: value for key, value in row.items() if value not in (None, [])}


def from_rounds(rounds: Iterable[tuple[str, str]]) -> Conversation:
    """A conversation of (prompt, answer) texts. An empty last answer makes it a row without a target."""
    messages = []
    for prompt, answer in rounds:
        messages.append({"role": "user", "content": prompt})
        messages.append({"role": "assistant", "content": answer})
    return Conversation(messages, pair=True)


def prompt_only(text: str) -> Conversation:
    return Conversation([{"role": "user", "content": text}], pair=True)


def last_answer(messages: list[Message]) -> int:
    """The index of the last trained turn."""
    return max(index for index, turn in enumerate(messages) if is_trained(turn))
