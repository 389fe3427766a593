"""Small inputs on which other trainers were reported to train the wrong tokens."""

import json
from pathlib import Path

import pytest

from paddle_trainers.cli.main import main
from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prompts import encode_prompt
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from tests.data.support import byte_tokenizer, marked, prepared, turns

CASES = Path(__file__).parents[1] / "cases"
CALL = '[CALL]{"name": "tide", "arguments": {"port": "Hull"}}'


def chatml_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return tokenizer


def tokens_of(dataset, tokenizer):
    """The first row's, with the trained ones in brackets."""
    first, *_ = dataset[0]["input_ids"].tolist()
    rest = zip([*dataset[0]["input_ids"][1:], None], dataset[0]["labels"], strict=True)
    name = tokenizer.backend.id_to_token
    return [name(first)] + [name(token) if label == -100 else f"[{name(label)}]" for token, label in rest]


@pytest.mark.parametrize(
    ("case", "expected", "told"),
    [
        (
            "reasoning-dropped",
            "Me: How many legs have two cats?\nBot: [<think>Each has four, so double it.</think>Eight.</s>]",
            "in 1 row, the chat template drops the last answer's thought, so it is trained",
        ),
        (
            "generation-prompt",
            "<|im_start|>user\nHow many legs have two cats?<|im_end|>\n<|im_start|>assistant\n"
            "[<think>\nEach has four.\n</think>\n\nEight.<|im_end|>]",
            None,
        ),
        (
            "system-on-last-turn",
            "[Q]Answer in one word.\n\nColour of grass?[A][Green.</s>]",
            "system text is put before the user's",
        ),
        (
            "tool-calls-alternation",
            f"[TOOLS]tide[/TOOLS][Q]High tide?[A][{CALL}</s>][GOT]12:00[/GOT][At noon.</s>]",
            None,
        ),
    ],
)
def test_a_templates_case(case, expected, told, capsys):
    tokenizer = chatml_tokenizer()
    dev = prepared(CASES / case / "rows.jsonl", tokenizer, ["dev"], chat_template=str(CASES / case / "template.jinja"))
    assert marked(dev["dev"], 0, tokenizer) == expected.replace("][", "")
    last_turn = json.loads((CASES / case / "rows.jsonl").read_text())["messages"][-1]
    assert dev["dev"].example(0).tgt == last_turn["content"]
    notices = capsys.readouterr().err
    assert told in notices if told else not notices


def test_generates_prompt_has_no_empty_thought():
    tokenizer = chatml_tokenizer()
    settings = DataSettings(chat_template=str(CASES / "generation-prompt/template.jinja"))
    prompt = tokenizer.decode(encode_prompt("Hi", settings, tokenizer, chat=True), special_tokens=True)
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("name", ["label.jsonl", "loss.jsonl"])
def test_turn_flags(name, capsys):
    tokenizer = byte_tokenizer()
    labels = prepared(CASES / "turn-flags" / name, tokenizer)["train"][0]["labels"]
    assert tokenizer.decode(labels, special_tokens=True) == "It is 7.</s>"
    assert "unused" not in capsys.readouterr().out


def test_value_parts(capsys):
    assert main(["inspect", str(CASES / "value-parts/rows.jsonl"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"messages": turns("Colour of grass?", "Green.")}


@pytest.mark.parametrize("name", ["pairs.jsonl", "text.jsonl"])
def test_no_second_bos_or_eos(name):
    tokenizer = TextTokenizer.from_folder(CASES / "pieces")
    tokens = tokens_of(prepared(CASES / "doubled-bos-eos" / name, tokenizer)["train"], tokenizer)
    assert [token for token in tokens if "s>" in token] == [tokens[0], tokens[-1]] == ["<s>", "[</s>]"]


def test_no_space_is_added_before_a_target():
    tokenizer = TextTokenizer.from_folder(CASES / "pieces")
    train = prepared(CASES / "target-extra-space/rows.jsonl", tokenizer)["train"]
    assert tokens_of(train, tokenizer) == ["<s>", "▁The", "▁kettle", "▁is", "[▁hot.]", "[</s>]"]


def test_legacy_false():
    tokenizer = TextTokenizer.from_folder(CASES / "legacy-false/tok")
    tokens = tokens_of(prepared(CASES / "legacy-false/rows.jsonl", tokenizer)["train"], tokenizer)
    assert (len(tokens), tokens[:2]) == (20, ["<s>", "▁["])
