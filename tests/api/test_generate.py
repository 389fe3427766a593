import json
from pathlib import Path

import pytest

from paddle_trainers import UserError, generate
from paddle_trainers.cli import generate as command
from paddle_trainers.cli.main import main
from paddle_trainers.generation.generator import Generator
from tests import runs, tiny_chat, tiny_seq2seq, tiny_tasks
from tests.data.support import turns, write_rows
from tests.released.support import RELEASE
from tests.tiny_chat import ids_of

FEW = {"tgt_length": 5, "threads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_chat.write_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def batches(monkeypatch):
    """The prompts' ids of each batch that a model is given."""
    seen = []
    original = Generator.generate

    def note(self, prompts, stop_ids):
        seen.append(prompts)
        return original(self, prompts, stop_ids)

    monkeypatch.setattr(Generator, "generate", note)
    return seen


def test_every_form_of_prompts_gives_a_list_with_the_commands_texts(model, tmp_path, capsys):
    file = tmp_path / "prompts.txt"
    file.write_text("red\nblue\n")
    assert main(["generate", str(model), "--input", str(file), *runs.flags(FEW)]) == 0
    red, blue = (json.loads(line)["output"] for line in capsys.readouterr().out.splitlines())
    assert red != blue
    assert generate(model, ["red", "blue"], **FEW) == [red, blue]
    assert generate(str(model), (turns("blue"), "red"), batch_size=1, **FEW) == [blue, red]
    assert generate(model, file, **FEW) == [red, blue]
    assert generate(model, "red", **FEW) == [red]
    assert generate(model, turns("red"), **FEW) == [red]
    assert generate(model, []) == []
    assert capsys.readouterr() == ("", "")
    with pytest.raises(UserError, match="also the name of a file"):
        generate(model, str(file))


def test_a_run_brings_its_template_lengths_and_search(job):
    keys = {"prompt_template": "Q {src}", "num_beams": 3, "do_eval": True, "eval_with_do_generation": True}
    run = runs.finetune(job, max_steps=1, **keys)
    records = runs.json_lines(run / "generated_output.json")
    prompts = [record["src"] for record in records]
    assert generate(run, prompts, threads=1) == [record["output"] for record in records]
    with pytest.raises(UserError, match="system needs a chat template"):
        generate(run, prompts, system="S")


def test_the_command_prints_each_batch_as_it_is_done(model, tmp_path, monkeypatch, capsys):
    printed_before = []
    monkeypatch.setattr(
        Generator,
        "generate",
        lambda self, prompts, stop_ids: printed_before.append(capsys.readouterr().out) or [[5]] * len(prompts),
    )
    (tmp_path / "prompts.txt").write_text("a\nb\nc\n")
    assert main(["generate", str(model), "--input", str(tmp_path / "prompts.txt"), "--batch_size", "2"]) == 0
    assert [text.count("\n") for text in printed_before] == [0, 2]


def test_system_goes_to_each_prompt_that_has_none_of_its_own(model, tmp_path, batches, capsys):
    given = ids_of("[system]S</s>[user]a</s>[assistant]")
    own = ids_of("[system]own</s>[user]b</s>[assistant]c</s>[user]d</s>[assistant]")
    flags = ["--system", "S", *runs.flags(FEW)]
    assert main(["generate", str(model), "--prompt", "a", *flags]) == 0
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"src": "a", "tgt": "x"}])
    assert main(["generate", str(model), "--input", str(pairs), *flags]) == 0
    assert capsys.readouterr().err == ""

    conversations = [turns("a"), turns("b", "c", "d", system="own"), turns("a", system="S")]
    generate(model, conversations, system="S", **FEW)
    assert "has a system turn of its own" in capsys.readouterr().err
    generate(model, write_rows(tmp_path / "a.jsonl", [{"messages": each} for each in conversations]), system="S", **FEW)
    assert batches == [[given], [given], [given, own, given], [given, own, given]]


def test_a_template_with_no_system_role_gets_the_text_in_the_users_turn(model, tmp_path, batches, capsys):
    drops_it = tmp_path / "template.jinja"
    drops_it.write_text(tiny_chat.TEMPLATE.replace("in messages", "in messages if turn.role != 'system'"))
    for _ in range(2):  # each call has its own notices
        generate(model, "a", system="S", chat_template=drops_it, **FEW)
        assert batches.pop() == [ids_of("[user]S\n\na</s>[assistant]")]
        assert "system text is put before the user's" in capsys.readouterr().err


def test_without_a_template_conversations_get_the_default_one(tmp_path, batches, capsys):
    generate(tiny_chat.write_model(tmp_path, template=None), turns("a"), **FEW)
    assert batches == [[ids_of("### User:\na\n\n### Assistant:\n")]]
    assert "the default one is used" in capsys.readouterr().err


def test_a_chat_model_tuned_on_plain_text_goes_on_with_texts_and_answers_turns(model, job, tmp_path, batches):
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": "an old pub"}])
    run = runs.finetune(job, model_name_or_path=model, dataset_name_or_path=texts, max_steps=1)
    (tmp_path / "prompts.txt").write_text("a\n")
    conversations = write_rows(tmp_path / "turns.jsonl", [{"messages": turns("a")}])
    for prompts in ("a", tmp_path / "prompts.txt", turns("a"), conversations):
        generate(run, prompts, **FEW)
    assert batches == [[ids_of("a")]] * 2 + [[ids_of("[user]a</s>[assistant]")]] * 2


def test_an_encoder_decoder_takes_texts_and_no_turns(tmp_path):
    t5 = tiny_seq2seq.write_model(tmp_path, "t5")
    (tmp_path / "prompts.txt").write_text("one\nseven\n")
    assert generate(t5, ["one", "seven"], **FEW) == generate(t5, tmp_path / "prompts.txt", **FEW)
    for arguments in ({"prompts": turns("one")}, {"prompts": "one", "system": "S"}):
        with pytest.raises(UserError, match="is an encoder-decoder"):
            generate(t5, **arguments)


@pytest.mark.parametrize(
    ("prompts", "keys", "message"),
    [
        ("a", {"tgt_lenght": 3}, "'tgt_lenght' is not a setting of generate. Did you mean 'tgt_length'"),
        ("a", {"max_new_tokens": 3}, "Here that is 'tgt_length'"),
        ("a", {"zero_padding": True}, "not a setting of generate"),
        ("a", {"tgt_length": "long"}, "tgt_length must be a whole number"),
        ("a", {"system": ["S"]}, "system must be text"),
        ("a", {"system": "\udcff"}, "system"),
        ("a", {"system": "S", "chat_template": "none"}, "system needs a chat template"),
        ("a", {"batch_size": 0}, "batch_size must be at least 1"),
        ("a", {"dtype": "int8"}, "dtype must be one of"),
        (None, {}, "not NoneType"),
        (b"a", {}, "not bytes"),
        ({"role": "user", "content": "a"}, {}, "not dict"),
        (["a", " "], {}, r"prompts\[1\]: it is empty"),
        (["a", []], {}, r"prompts\[1\]: it is empty"),
        (["a", 7], {}, r"prompts\[1\]: it must be a text or a list of turns, not int"),
        ([["a", "b"]], {}, "must be an object with a role and content"),
        ([{"role": "user"}], {}, "content' is missing"),
        ([{0: "a"}], {}, "role' is missing"),
        (turns("a", "b"), {}, "ends with the assistant's turn"),
        (Path("missing.csv"), {}, "missing.csv"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(model, prompts, keys, message, monkeypatch):
    monkeypatch.delattr("paddle_trainers.jobs.generate.load_model")
    with pytest.raises(UserError, match=message):
        generate(model, prompts, **keys)


def test_what_is_no_language_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="writes no text.*finetune with do_predict"):
        generate(tiny_tasks.write_encoder(tmp_path), "a")
    with pytest.raises(UserError, match="must be a name or a folder, not object"):
        generate(object(), "a")


def test_every_released_abbreviation_means_the_same_flag():
    released = json.loads((RELEASE / "flags.json").read_text())["generate"]
    parser = command._parser()
    for flag in set(released) - {"--help"}:
        rest = ["1", "model"] if flag in ("--prompt", "--input") else ["1", "model", "--input", "file"]
        for length in range(len("--x"), len(flag)):
            if [each for each in released if each.startswith(flag[:length])] == [flag]:
                assert parser.parse([flag[:length], *rest]) == parser.parse([flag, *rest])
