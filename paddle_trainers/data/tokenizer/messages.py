"""Messages and tools in the form that chat templates expect, which is that of OpenAI's API."""

import json
from typing import Any

from paddle_trainers.data.io.encodings import check_text
from paddle_trainers.data.io.records import RowError

# Both are parsed JSON. A message has `role` and `content`, and may have `tool_calls`, `weight` and more.
Message = dict[str, Any]
Tools = list[dict[str, Any]]


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def as_json(value: object, name: str = "tools") -> str:
    """`value` as a template's `tojson` writes it. `name` is the field that an error blames."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise RowError(f"field {name!r} holds a value that JSON cannot: {error}") from error
    check_text(text, f"field {name!r}")
    return text
