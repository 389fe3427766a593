import json
from pathlib import Path

import pytest

from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.hub import model_folder
from tests.data.support import TEMPLATE, byte_tokenizer, marked, prepared, turns, write_rows

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": '{"z": 1}'}}]}
TOOL_ROW = {
    "messages": [*turns("Time?", system="S"), CALL, {"role": "tool", "content": "9"}, *turns("", "Nine")[1:]],
    "tools": [{"name": "clock"}],
}
SPELLED_CALL = '<tool_call>\n{"name": "clock", "arguments": {"z": 1}}\n</tool_call>'
TWO_ROLES = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ m.role[0] }}:{{ m.content | trim }}{{ ' ' + eos_token if m.role == 'assistant' }}{% endfor %}"
)
OWN_TOOLS = (
    "{{ tools | map(attribute='function.name') | join if tools }}{% for m in messages %}<|open|>{% generation %}"
    "{{ 'CALL' + m.tool_calls[0].function | tojson if m.tool_calls else m.content }}{% endgeneration %}<|close|>"
    "{% endfor %}"
)


@pytest.fixture
def show(tmp_path):
    def show(row, template=TEMPLATE, **keys):
        tokenizer = byte_tokenizer(template)
        return marked(prepared(write_rows(tmp_path / "a.json", [row]), tokenizer, **keys)["train"], 0, tokenizer)

    return show


@pytest.mark.hub
def test_ids_equal_those_of_transformers_and_only_answers_are_trained(tmp_path):
    reference = json.loads((Path(__file__).parents[2] / "references/chat.json").read_text("utf-8"))
    tokenizer = TextTokenizer.from_folder(model_folder(reference["model"], weights=False))
    dev = prepared(write_rows(tmp_path / "a.json", reference["cases"]), tokenizer, ["dev"])["dev"]
    for index, case in enumerate(reference["cases"]):
        assert dev[index]["input_ids"].tolist() == case["ids"][:-1]
        assert dev.example(index).prompt_ids == case["prompt_ids"]
        answers = [turn["content"] + "<|im_end|>" for turn in case["messages"] if turn["role"] == "assistant"]
        assert tokenizer.decode(dev[index]["labels"], special_tokens=True) == "".join(answers)


def test_every_answer_and_its_end_is_trained_unless_its_weight_is_zero(show):
    messages = turns("a", "a", "a", "a")
    user = "<|open|>user:a<|close|>;<|open|>assistant:"
    answer = "a<|close|>"
    assert show({"messages": messages}) == f"{user}[{answer}];{user}[{answer}]"
    messages[1]["weight"] = 0
    assert show({"messages": messages}) == f"{user}{answer};{user}[{answer}]"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            TWO_ROLES,
            'u:S\n\n<tools>\n{"type": "function", "function": {"name": "clock"}}\n</tools>\n\nTime?'
            f"a:[{SPELLED_CALL} </s>]u:<tool_response>\n9\n</tool_response>a:[Nine </s>]",
        ),
        (
            OWN_TOOLS,
            "clock<|open|>S<|close|><|open|>Time?<|close|>"
            '<|open|>[CALL{"name": "clock", "arguments": {"z": 1}}<|close|>]'
            "<|open|>9<|close|><|open|>[Nine<|close|>]",
        ),
    ],
    ids=["no system or tools", "its own tools"],
)
def test_no_turn_or_call_vanishes(show, capsys, template, expected):
    assert show(TOOL_ROW, template) == expected
    assert ("cannot write all of the data" in capsys.readouterr().err) == (template == TWO_ROLES)


def test_text_beside_a_call_survives_a_template_that_drops_it(show):
    row = {"messages": [*turns("Time?"), {**CALL, "content": "Wait"}]}
    assert f"[Wait\n{SPELLED_CALL}<|close|>]" in show(row, OWN_TOOLS)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}{{ m.content }}|{% endfor %}", "a|[b</s>]|c|[d</s>]"),
        (
            "{% for m in messages %}{{ '?' if loop.last }}{{ m.content }}{{ '</s>' if loop.last else '<|close|>' }}"
            "{% endfor %}",
            "a<|close|>[b<|close|>]c<|close|>?[d</s>]",
        ),
    ],
    ids=["no end token", "the last turn differs"],
)
def test_unusual_templates(show, template, expected):
    assert show({"messages": turns(*"abcd")}, template) == expected


def test_paddlenlps_older_template_file(show, tmp_path):
    older = {"system": "S\n", "conversation": ["\n{{index}}>{{user}}=", "{{bot}}</s>"], "query": "\n>{{query}}="}
    (tmp_path / "old.json").write_text(json.dumps(older))
    row = {"src": ["a", "c"], "tgt": ["b", "d"]}
    assert show(row, chat_template=str(tmp_path / "old.json")) == "S\n\n0>a=[b</s>]\n1>c=[d</s>]"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for %}", "not valid Jinja"),
        ("{{ messages[0].content }}", "does not write the assistant's turns"),
        ("{% for m in messages[-2:] %}{{ m.content }}</s>{% endfor %}", "line 1: .*leaves out .* turn 1"),
    ],
)
def test_a_template_that_would_lose_data_or_leave_its_sandbox_is_refused(show, template, message):
    with pytest.raises(UserError, match=message):
        show({"messages": turns("one", "two", "three", "four")}, template)


def test_the_oldest_turns_go_first_and_the_system_turn_stays(show, capsys):
    row = {"messages": turns("one", "1", "two", "2", "0123456789" * 5, "3", system="S")}
    system = "<|open|>system:S<|close|>;<|open|>user:"
    ending = "<|close|>;<|open|>assistant:[3<|close|>]"
    assert show(row, max_length=110) == f"{system}two<|close|>;<|open|>assistant:[2<|close|>];<|open|>user:" + (
        "0123456789" * 5 + ending
    )
    assert show(row, max_length=50, src_length=40) == f"{system}0123456789{ending}"
    assert "1 lost part of the prompt, 1 lost whole turns" in capsys.readouterr().err


def test_one_conversation_gives_all_splits_the_default_template_which_is_saved(tmp_path):
    write_rows(tmp_path / "train.json", [{"src": "a", "tgt": "b"}] * 5000 + [{"src": ["c", "e"], "tgt": ["d", "f"]}])
    write_rows(tmp_path / "dev.json", [{"src": "g", "tgt": "h"}])
    tokenizer = byte_tokenizer(bos=True)
    data = prepared(tmp_path, tokenizer, ["train", "dev"])
    assert len(data["train"]) == 5001
    assert marked(data["train"], 0, tokenizer) == "<s>### User:\na\n\n### Assistant:\n[b</s>]\n"
    assert marked(data["dev"], 0, tokenizer) == "<s>### User:\ng\n\n### Assistant:\n[h</s>]\n"
    tokenizer.save_pretrained(tmp_path / "run")
    again = prepared(tmp_path, TextTokenizer.from_folder(tmp_path / "run"), ["dev"])
    assert again["dev"].fingerprint == data["dev"].fingerprint


def test_none_removes_the_template_and_the_end_of_turn_stops_generation(show, tmp_path):
    assert show({"src": "a", "tgt": "b"}, chat_template="none") == "a[b</s>]"
    tokenizer = byte_tokenizer(TEMPLATE)
    dev = prepared(write_rows(tmp_path / "b.json", [{"messages": [*turns("Time?"), CALL]}]), tokenizer, ["dev"])["dev"]
    assert tokenizer.decode(dev.stop_ids, True) == "<|close|></s>" and dev.example(0).tgt == SPELLED_CALL
