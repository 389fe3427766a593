"""The families and conversations of templates.json. Each text has a word in capitals that no other has."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).with_name("templates")


class Family(NamedTuple):
    tokenizer: str
    answer: str
    """A pattern whose group is what the model writes of each answer."""


CHATML = r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)"
CHATML_UNTHINKING = r"<\|im_start\|>assistant\n(?:<think>\n\n</think>\n+)?(.*?<\|im_end\|>)"
GEMMA = r"<start_of_turn>model\n(.*?<end_of_turn>)"
FAMILIES = {
    "llama3": Family("bytes", r"assistant<\|end_header_id\|>\n\n(.*?<\|eot_id\|>)"),
    "qwen2_5": Family("bytes", CHATML),
    "qwen3": Family("bytes", CHATML),
    "qwen3 enable_thinking=false": Family("bytes", CHATML_UNTHINKING),
    "smollm3": Family("bytes", CHATML_UNTHINKING),
    "smollm3 enable_thinking=false": Family("bytes", CHATML_UNTHINKING),
    "mistral": Family("pieces", r"(?:\[/INST\]|\[/TOOL_RESULTS\](?!\[TOOL_R))(.*?</s>)"),
    "gemma2": Family("pieces", GEMMA),
    "gemma3": Family("pieces", GEMMA),
    "phi3": Family("pieces", r"<\|assistant\|>\n(.*?<\|end\|>)"),
    "ernie4_5": Family("pieces", r"Assistant: (.*?<\|end_of_sentence\|>)"),
    "deepseek_r1": Family("bytes", r"<\|Assistant\|>(.*?</s>)"),
    "granite": Family("bytes", r"assistant<\|end_of_role\|>(.*?</s>)"),
    "olmo2": Family("bytes", r"<\|assistant\|>\n(.*?</s>)"),
}


def template_of(family):
    return (FOLDER / f"{family.split()[0]}.jinja").read_text()


def variables_of(family):
    return {"enable_thinking": False} if family.endswith("enable_thinking=false") else {}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*cities, content=""):
    functions = [{"name": "TIDE", "arguments": {"port": city}} for city in cities]
    made = [{"id": f"call0000{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return turn("assistant", content, tool_calls=made)


def result(number, content):
    return turn("tool", content, tool_call_id=f"call0000{number}")


SYSTEM = turn("system", "Be BRIEF.")
ROUND = [turn("user", "Name a RIVER."), turn("assistant", "The THAMES.")]
ASKED = turn("user", "Is the WATER high?")
ANSWERED = turn("assistant", "It is at NOON, café 今天.")
TOOLS = [{"type": "function", "function": {"name": "TIDE", "description": "Of a HARBOUR"}}]
ROWS = {
    "one round": {"messages": ROUND},
    "system": {"messages": [SYSTEM, *ROUND]},
    "a switch in the system text": {"messages": [turn("system", "Be BRIEF. /no_think"), *ROUND]},
    "two rounds": {"messages": [*ROUND, ASKED, ANSWERED]},
    "system and two rounds": {"messages": [SYSTEM, *ROUND, ASKED, ANSWERED]},
    "the same words throughout": {"messages": [turn("user", "the"), turn("assistant", "the")] * 2},
    "inline thought": {"messages": [ASKED, turn("assistant", "<think>\nThe MOON pulls.\n</think>\n\nAt NOON.")]},
    "thought in a field": {"messages": [*ROUND, ASKED, {**ANSWERED, "reasoning_content": "The MOON pulls."}]},
    "a call": {"messages": [ASKED, calls("HULL"), result(0, "TWELVE"), ANSWERED], "tools": TOOLS},
    "a call, then a round": {"messages": [ASKED, calls("HULL"), result(0, "TWELVE"), ANSWERED, *ROUND], "tools": TOOLS},
    "two calls": {
        "messages": [SYSTEM, ASKED, calls("HULL", "LEITH"), result(0, "TWELVE"), result(1, "ELEVEN"), ANSWERED],
        "tools": TOOLS,
    },
    "ends with a call and words": {"messages": [*ROUND, ASKED, calls("HULL", content="I will LOOK.")], "tools": TOOLS},
}


# Settings of a tokenizer of Llama's class, and texts on which they differ.
SPACE_SETTINGS = [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False}, {"add_prefix_space": True}]
SPACED_TEXTS = ["The kettle", " The kettle", "<s>The</s> kettle</s>is"]


def write_llama_tokenizer(folder, settings):
    shutil.copy(FOLDER.parents[1] / "data/cases/pieces/tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **settings}))


def words(value):
    return set(re.findall(r"\b[A-Z]{4,}\b", repr(value)))
