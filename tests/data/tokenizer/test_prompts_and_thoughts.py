"""What is trained follows the generation prompt, and no thought vanishes unsaid."""

import datetime
import random

import pytest

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prompts import encode_prompt
from paddle_trainers.data.tokenizer.environment import JinjaTemplate
from paddle_trainers.data.tokenizer.template_files import with_defaults
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from tests.data.support import TEMPLATE, byte_tokenizer, marked, prepared, turns, write_rows

DROPS_THOUGHTS = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{{ opening }}{% endif %}"
)
SWITCHED = TEMPLATE + "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}"


@pytest.fixture
def show(tmp_path, capsys):
    """The row with its trained text in brackets, its prompt, its reference, and the notices."""

    def show(messages, template, row=None, **keys):
        tokenizer = byte_tokenizer(template)
        path = write_rows(tmp_path / "a.json", [{"messages": messages, **(row or {})}])
        dev = prepared(path, tokenizer, ["dev"], **keys)["dev"]
        example = dev.example(0)
        prompt = tokenizer.decode(example.prompt_ids, special_tokens=True)
        return marked(dev, 0, tokenizer), prompt, example.tgt, capsys.readouterr().err

    return show


@pytest.mark.parametrize(
    ("opening", "answer", "trained"),
    [
        ("", {"content": "<think>t</think>b"}, "<think>t</think>b"),
        ("", {"content": "b", "reasoning_content": "t"}, "<think>\nt\n</think>\n\nb"),
        ("", {"content": None, "thinking": "t"}, "<think>\nt\n</think>\n\n"),
        ("", {"content": "<think>s</think>x<think>t</think>b"}, "<think>s</think>x<think>t</think>b"),
        ("<think>\n", {"content": "<think>t</think>b"}, "t</think>b"),
        ("<think>\n", {"content": "t</think>b"}, "t</think>b"),
        ("<think>\n", {"content": "b", "reasoning": "t"}, "t\n</think>\n\nb"),
    ],
)
def test_a_dropped_thought_is_trained_where_the_model_would_write_it(show, opening, answer, trained):
    messages = [*turns("q"), {"role": "assistant", **answer}]
    row, prompt, reference, _ = show(messages, DROPS_THOUGHTS, chat_template_kwargs={"opening": opening})
    assert prompt == f"u:q</s>a:{opening}"
    assert row == f"{prompt}[{trained}</s>]"
    assert reference == trained.strip()


def test_a_thought_that_cannot_be_trained_is_counted_and_not_scored(show):
    row, _, reference, told = show(turns("p", "<think>s</think>a", "q", "<think>t</think>b"), DROPS_THOUGHTS)
    assert row == "u:p</s>a:[a</s>]u:q</s>a:[<think>t</think>b</s>]"
    assert "in 1 row, the chat template drops the thought of an earlier answer" in told

    skipping = {"opening": "<think></think>"}
    row, _, reference, told = show(turns("q", "<think>t</think>b"), DROPS_THOUGHTS, chat_template_kwargs=skipping)
    assert (row, reference) == ("u:q</s>a:<think></think>[b</s>]", "b")
    assert "has the model skip it, so it is not trained" in told


def test_an_answer_without_the_thought_that_its_prompt_opens_is_told_of(show):
    row, prompt, _, told = show(turns("q", "b"), DROPS_THOUGHTS, chat_template_kwargs={"opening": "<think>"})
    assert (row, prompt) == ("u:q</s>a:[b</s>]", "u:q</s>a:<think>")
    assert "training and generation differ" in told


@pytest.mark.parametrize("where", ["settings", "row"])
def test_a_variable_that_only_the_prompt_shows_is_in_training_too(show, where):
    given = {"chat_template_kwargs": {"enable_thinking": False}}
    row, prompt, reference, told = show(turns("q", "b"), SWITCHED, **(given if where == "settings" else {"row": given}))
    assert prompt == "<|open|>user:q<|close|>;<|open|>assistant:<think></think>"
    assert (row, reference, told) == (f"{prompt}[b<|close|>]", "b", "")


def test_the_variables_are_saved_with_the_template_and_can_be_set_again(tmp_path):
    tokenizer = byte_tokenizer(SWITCHED)
    path = write_rows(tmp_path / "a.json", [{"src": "q", "tgt": "b"}])
    prepared(path, tokenizer, chat_template_kwargs={"enable_thinking": False})
    tokenizer.save_pretrained(tmp_path / "run")
    saved = TextTokenizer.from_folder(tmp_path / "run")
    assert saved.decode(encode_prompt("q", DataSettings(), saved, chat=True)).endswith("<think></think>")
    thinking = DataSettings(chat_template_kwargs={"enable_thinking": True})
    assert saved.decode(encode_prompt("q", thinking, saved, chat=True)).endswith("assistant:")


def test_any_json_value_is_the_same_as_a_default_and_as_an_argument():
    rng = random.Random(0)

    def value(depth):
        text = "".join(rng.choices(["'", '"', "\\", "\n", "\r", "%}", "{{", "#}", "é", "😀", "\0", "a"], k=4))
        if depth and rng.random() < 0.5:
            return rng.choice([[value(depth - 1), value(depth - 1)], {text: value(depth - 1)}])
        return rng.choice([text, text, None, True, False, -3, 1e-7, 2.5e20])

    for start in ["\n", "  {% if true %}a{% endif %}", " a"] * 10:
        source = start + "{{ x | tojson }}"
        given = {"x": value(3)}
        assert JinjaTemplate(with_defaults(source, given)).render({}) == JinjaTemplate(source).render(given)


@pytest.mark.parametrize(
    ("template", "variables", "message"),
    [
        (SWITCHED, {"enable_thinkng": False}, "Did you mean 'enable_thinking'"),
        (SWITCHED, {"add_generation_prompt": True}, "no variable of the chat template"),
        (None, {"enable_thinking": False}, "no chat template is in use"),
    ],
)
def test_a_variable_that_would_do_nothing_is_refused(show, template, variables, message):
    with pytest.raises(UserError, match=message):
        show(turns("q", "b"), template, chat_template_kwargs=variables)


def test_the_date_is_the_given_one_or_today(show):
    dated = "{{ strftime_now('%d %b %Y, %H:%M') }}" + TEMPLATE
    assert show(turns("q", "b"), dated, chat_template_date="2024-02-29")[0].startswith("29 Feb 2024, 00:00<")
    days = {datetime.date.today()}
    row, prompt, _, _ = show(turns("q", "b"), dated)
    days.add(datetime.date.today())
    assert row[:18] == prompt[:18] and row[:18] in {day.strftime("%d %b %Y, 00:00") for day in days}
    with pytest.raises(UserError, match="chat_template_date must be"):
        show(turns("q", "b"), dated, chat_template_date="29 Feb")


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("{{ bos_token }}" + DROPS_THOUGHTS, turns("<s>q", "b</s>"), "<s>u:q</s>a:[b</s>]"),
        ("{% for m in messages %}{{ m.content }}|{% endfor %}", turns("q", "b</s>\n"), "q|[b</s>]"),
        (
            "{% for m in messages %}>{{ m.content }}{{ '</s>' if not loop.last }}{% endfor %}",
            turns(*"paqb"),
            ">p</s>>[a</s>]>q</s>>[b</s>]",
        ),
        (
            "{{ raise_exception('no system') if messages[0].role != 'system' }}" + DROPS_THOUGHTS,
            turns("q", "b", system="S"),
            "s:S</s>u:q</s>a:[b</s>]",
        ),
        (
            "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}",
            turns("Be brief, I said", "b", system="Be brief"),
            "Be brief\n\nBe brief, I said</s>[b</s>]",
        ),
    ],
    ids=["BOS and EOS", "an added EOS", "no end on the last turn", "needs a system turn", "drops repeated words"],
)
def test_each_token_and_turn_is_there_once(show, template, messages, expected):
    assert show(messages, template)[0] == expected
