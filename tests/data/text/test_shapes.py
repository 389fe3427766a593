import json
import re
from pathlib import Path

import pytest

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.io.records import BadRows
from paddle_trainers.data.text.reading import ConversationFile
from paddle_trainers.data.text.shapes import SHAPES
from paddle_trainers.errors import UserError
from tests.data.support import turns, write_rows

TOOL = {"name": "clock", "parameters": {"type": "object"}}


@pytest.fixture
def read(tmp_path):
    def read(*rows, **keys):
        bad = BadRows()
        file = ConversationFile(write_rows(tmp_path / "rows.json", rows), DataSettings(**keys), bad)
        conversations = [conversation for _, conversation in file]
        bad.refuse()
        return file.shape.name, conversations

    return read


@pytest.mark.parametrize(
    ("shape", "row"),
    [
        ("src/tgt", {"src": ["a", "c"], "tgt": ["b", "d"], "context": {"system": "S"}}),
        ("prompt/completion", {"prompt": turns("a", "b", "c", system="S"), "completion": turns("", "d")[1:]}),
        ("Alpaca", {"Instruction": "c", "input": "", "output": "d", "history": [["a", "b"]], "system": "S"}),
        ("messages", {"messages": turns("a", "b", "c", "d", system="S"), "prompt": "a"}),
        ("messages", {"messages": json.dumps(turns("a", "b", "c", [{"type": "text", "text": "d"}], system="S"))}),
        (
            "ShareGPT",
            {"system": "S", "conversations": [{"from": ("human", "gpt")[n % 2], "value": "abcd"[n]} for n in range(4)]},
        ),
    ],
)
def test_every_shape_gives_the_same_turns(read, shape, row):
    name, (conversation,) = read(row)
    assert (name, conversation.messages) == (shape, turns("a", "b", "c", "d", system="S"))


def test_the_manual_shows_each_shape(read):
    manual = (Path(__file__).parents[3] / "docs/reference/data.md").read_text("utf-8")
    blocks = re.findall(r"```json\n(.*?)```", manual, re.DOTALL)
    shapes = [read(*map(json.loads, block.splitlines()))[0] for block in blocks]
    assert shapes == [shape.name for shape in SHAPES]


def test_alpaca_input_follows_the_instruction(read):
    _, (conversation,) = read({"instruction": "Add", "input": 12, "output": 3, "text": "ignored"})
    assert conversation.messages == turns("Add\n\n12", "3")


def test_sharegpt_and_openai_tool_use_are_the_same(read):
    said = [("human", "Time?"), ("function_call", '{"name": "clock", "arguments": {"z": 1}}'), ("observation", "9")]
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in said], "tools": json.dumps([TOOL])}
    call = {"type": "function", "function": {"name": "clock", "arguments": '{"z": 1}'}}
    messages = [*turns("Time?"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "9"}]
    _, (openai,) = read({"messages": messages, "tools": [{"type": "function", "function": TOOL}]})
    assert read(sharegpt)[1] == [openai]
    assert openai.messages[1]["tool_calls"][0]["function"] == {"name": "clock", "arguments": {"z": 1}}
    assert read(openai.to_json())[1] == [openai]


def test_columns_are_mapped_even_over_known_names(read):
    row = {"The Question": "a", "src": "b", "tgt": "c"}
    assert read(row, columns={"src": "the question", "tgt": "src"})[1][0].messages == turns("a", "b")


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"question": "a", "reply": "b"}, None, "no known shape.*'question', 'reply'.*columns"),
        ({"text": "a", "label": "b"}, None, "no known shape.*'text', 'label'"),
        ({"src": "a", "tgt": "b", "prompt": "c", "completion": "d"}, None, "several shapes"),
        ({"question": "a", "tgt": "b"}, {"src": "questoin"}, "Did you mean 'question'"),
        ({"question": "a", "tgt": "b"}, {"question": "src"}, "maps our fields"),
        ({"src": ["a", "b"], "tgt": ["c"]}, None, "line 1: field 'src' has 2 turns and field 'tgt' has 1"),
        ({"src": "\ud83d", "tgt": "b"}, None, "field 'src' has a broken character"),
        ({"src": "a", "tgt": float("nan")}, None, "field 'tgt' is nan"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, None, r"'messages\[0\]' has the role 'narrator'"),
        ({"messages": turns("a", None)}, None, r"'messages\[1\].content' is missing"),
        ({"messages": turns([{"type": "image_url"}], "b")}, None, "'image_url', and only text"),
        ({"messages": turns("a", "b"), "tools": "[{"}, None, "field 'tools': not valid JSON"),
        ({"messages": turns(*"ab" * 501)}, None, "1,002 turns"),
    ],
)
def test_refusals_name_the_columns_or_the_field(tmp_path, row, columns, message):
    (tmp_path / "rows.json").write_text(json.dumps(row))
    bad = BadRows()
    with pytest.raises(UserError, match=message):
        list(ConversationFile(tmp_path / "rows.json", DataSettings(columns=columns), bad))
        bad.refuse()
