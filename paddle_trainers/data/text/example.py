"""One row as generation and its metrics see it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Example:
    prompt_ids: list[int]
    """The tokens before the last answer, exactly as training lays them out."""
    src: str
    """The prompt as the file has it; in a conversation, the last user turn before that answer."""
    tgt: str
    """The whole answer, however much of it fits into `max_length`. Empty if the row has none."""
    references: list[str] | None = None
