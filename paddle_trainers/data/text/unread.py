"""Columns that change what a row means. Where one of them is not read, a notice says what is trained instead."""

from collections.abc import Mapping, Sequence

from paddle_trainers.data.io.fields import is_blank
from paddle_trainers.data.io.records import quoted

_CONSEQUENCES = {
    "the prompts lack them. Put their text into the prompt, or in Alpaca's shape set columns to input=COLUMN": (
        "input",
        "context",
        "passage",
        "documents",
        "choices",
        "options",
        "history",
    ),
    "the rows have no such system text. Name one in columns, as system=COLUMN": (
        "system_prompt",
        "system_message",
    ),
    "the answers lack that reasoning. Put it into the answer, between <think> and </think>": (
        "reasoning",
        "reasoning_content",
        "thinking",
    ),
    "no preference is learnt: each row's own answer is trained": (
        "chosen",
        "rejected",
        "rejected_response",
        "rejected_messages",
    ),
    "only the rows' text is trained": (
        "image",
        "images",
        "image_info",
        "video",
        "videos",
        "video_info",
        "audio",
        "audios",
    ),
    "every answer counts the same": ("sample_weight", "mask", "masked"),
}


def unread_notices(samples: Mapping[str, Sequence[object]]) -> list[str]:
    """`samples` has the first values of each column that is not read."""
    filled = [name for name, values in samples.items() if not all(map(is_blank, values))]
    notices = []
    for consequence, names in _CONSEQUENCES.items():
        found = [name for name in filled if name in names]
        if found:
            notices.append(f"the values of {quoted(found)} are not read, so {consequence}")
    return notices
