"""Templates whose answers have no end token of their own, and prompts that already have a template's tokens."""

import pytest

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prompts import encode_prompt, read_prompts
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from tests.data.support import TEMPLATE, byte_tokenizer, marked, prepared, turns, write_rows

# As in GLM's templates, an answer runs until the next turn's token.
UNENDED = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
CALL = {"role": "assistant", "content": "So ", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
RESULT = {"role": "tool", "content": "r"}
ANSWER = {"role": "assistant", "content": "b"}


def tokenizer_that_stops_at(*stops):
    backend = byte_tokenizer().backend
    backend.add_special_tokens(list(stops))
    config = {"eos_token": "</s>", "eos_token_id": [backend.token_to_id(stop) for stop in stops]}
    return TextTokenizer(backend, config, UNENDED)


@pytest.mark.parametrize(
    ("stops", "answers", "expected"),
    [
        (["<user>", "<tool>"], [CALL, RESULT, ANSWER], '[So f({"x": 1})<tool>]r<assistant>[b<user>]'),
        (["<user>", "<tool>"], [CALL], '[So f({"x": 1})<tool>]'),
        ([], [CALL, RESULT, ANSWER], '[So f({"x": 1})</s>]<tool>r<assistant>[b</s>]'),
        ([], [{**CALL, "weight": 0}, RESULT, CALL], 'So f({"x": 1})</s><tool>r<assistant>[So f({"x": 1})</s>]'),
        ([], [{**CALL, "content": "", "thinking": "t"}], '[<think>\nt\n</think>\n\nf({"x": 1})</s>]'),
    ],
)
def test_calls_keep_the_templates_syntax_and_get_an_end(stops, answers, expected, tmp_path, capsys):
    tokenizer = tokenizer_that_stops_at(*stops)
    messages = [*turns("a"), *answers]
    dev = prepared(write_rows(tmp_path / "a.json", [{"messages": messages}]), tokenizer, ["dev"])["dev"]
    assert marked(dev, 0, tokenizer) == f"<user>a<assistant>{expected}"
    assert "<tool_call>" not in capsys.readouterr().err

    asked = write_rows(tmp_path / "b.json", [{"messages": messages[:-1]}])
    (generated,) = read_prompts(asked, DataSettings(), tokenizer, chat=True)
    prompt = generated.prompt_ids
    assert prompt == dev.example(0).prompt_ids == dev[0]["input_ids"].tolist()[: len(prompt)]


def test_the_notice_counts_the_rows_whose_calls_become_text(tmp_path, capsys):
    drops_words = UNENDED.replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}")
    rows = [{"messages": [*turns("a"), {**CALL, "content": words}]} for words in ("", "So ", "Well ")]
    prepared(write_rows(tmp_path / "a.json", rows), byte_tokenizer(drops_words), ["dev"])
    assert "tool calls are written as <tool_call> text (2 rows)" in capsys.readouterr().err


def test_a_bos_that_opens_every_turn_stays_in_a_prompt(tmp_path, capsys):
    tokenizer = TextTokenizer(byte_tokenizer().backend, {"bos_token": "<|open|>", "eos_token": "</s>"}, TEMPLATE)
    rows = [{"src": "<|open|>user:hi", "tgt": "b"}, {"src": "What is <|open|>?", "tgt": "b"}]
    dev = prepared(write_rows(tmp_path / "a.json", rows), tokenizer, ["dev"])["dev"]
    assert marked(dev, 0, tokenizer).startswith("<|open|>user:<|open|>user:hi<|close|>")
    told = capsys.readouterr().err
    assert "in 1 row, a prompt already has" in told and "chat_template none" in told


def test_generate_says_that_a_prompt_is_already_templated(capsys):
    tokenizer = byte_tokenizer("<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}")
    prompt = encode_prompt(" <s>user: hi</s>assistant: ", DataSettings(), tokenizer, chat=True)
    assert tokenizer.decode(prompt, special_tokens=True).count("<s>") == 1
    assert "chat_template none" in capsys.readouterr().err
