"""Columns that change what a row means. Where one of them is not read, a notice says what is trained instead."""

from collections.abc import Mapping, Sequence

from paddle_trainers.data.io.fields import is_blank
from paddle_trainers.data.io.records import quoted

_CONSEQUENCES = {
    "the prompts lack them. Put their text into the prompt": (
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
        "is_system",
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
    "every answer counts the same. Only marks of 0 and 1, or true and false, are read": (
        "weight",
        "loss_weight",
        "loss_scale",
        "loss_mask",
        "sample_weight",
        "kto_tag",
    ),
}
# A `label` that is no mark is a topic or the like, unless it has one of these values.
_VERDICTS = {"-1", "no", "bad", "wrong", "incorrect", "rejected", "undesirable"}


def unread_notices(samples: Mapping[str, Sequence[object]]) -> list[str]:
    """`samples` has the first values of each column that is not read."""
    filled = [name for name, values in samples.items() if not all(map(is_blank, values))]
    notices = []
    for consequence, names in _CONSEQUENCES.items():
        found = [name for name in filled if name in names]
        if found:
            notices.append(f"the values of {quoted(found)} are not read, so {consequence}")
    if any(str(value).strip().lower() in _VERDICTS for value in samples.get("label", ())):
        notices.append("the values of 'label' are not read, so every answer is trained. Mark them as true or false")
    return notices
