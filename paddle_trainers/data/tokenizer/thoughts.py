"""An answer's thought: the reasoning before it, in a field of its own or between <think> tags in its content."""

import re

from paddle_trainers.data.tokenizer.messages import Message

THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
OPEN = "<think>"
CLOSE = "</think>"
_TAG = re.compile(f"{OPEN}|{CLOSE}")


def thought_field(message: Message) -> str:
    return next((message[name] for name in THOUGHT_FIELDS if name in message), "")


def thought_parts(message: Message) -> list[str]:
    """The texts of the message's thought, without tags. Empty if it has none."""
    inline = _TAG.split(message["content"].rpartition(CLOSE)[0])
    return [part.strip() for part in [thought_field(message), *inline] if part.strip()]


def without_thought(content: str) -> str:
    return content.rpartition(CLOSE)[2]


def opens_thought(prompt: str) -> bool:
    """Whether the prompt leaves the model inside a thought."""
    return prompt.rstrip().endswith(OPEN)


def closes_thought(prompt: str) -> bool:
    """Whether the prompt has the model skip its thought."""
    return prompt.rstrip().endswith(CLOSE)


def as_written_after(prompt: str, message: Message) -> str:
    """The message's thought and content, as a model would write them after this prompt."""
    content = message["content"]
    thought = thought_field(message).strip()
    if thought and thought not in content.rpartition(CLOSE)[0]:
        content = f"{OPEN}\n{thought}\n{CLOSE}\n\n{content}"
    if opens_thought(prompt) and content.lstrip().startswith(OPEN):
        return content.lstrip().removeprefix(OPEN).lstrip()
    return content
