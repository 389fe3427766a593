import io

import pytest

from paddle_trainers import generate
from paddle_trainers.cli.main import main
from paddle_trainers.generation.generator import Generator
from tests import runs, tiny_chat
from tests.data.support import turns
from tests.tiny_chat import ids_of

KEYS = {"tgt_length": 4, "system": "S", "threads": 1}


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_chat.write_model(tmp_path_factory.mktemp("chat"), max_position_embeddings=128)


@pytest.fixture
def talk(model, monkeypatch, capsys):
    """Gives the command these bytes, and returns its status, stdout and stderr."""

    def run(typed, *flags, stream=io.TextIOWrapper):
        monkeypatch.setattr("sys.stdin", stream(io.BytesIO(typed), "utf-8", newline="\n"))
        status = main(["chat", str(model), *runs.flags(KEYS), *flags])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def prompts(monkeypatch):
    """Those of a model that always gives the same answer, and is interrupted at its end if it was asked "stop"."""
    seen = []

    def stream(self, prompt, stop_ids):
        seen.append(prompt)
        yield from ids_of("a\nb\x1b")
        if prompt[-16:] == ids_of("stop</s>[assistant]"):
            raise KeyboardInterrupt
        yield 0

    monkeypatch.setattr(Generator, "stream", stream)
    return seen


def test_each_line_of_a_pipe_is_a_turn_and_stdout_has_only_the_answers(model, talk):
    (first,) = generate(model, "red", **KEYS)
    second, afresh = generate(model, [turns("red", first, "/etc"), "blue"], **KEYS)
    status, out, err = talk(b"red\r\n\n/etc\n/reset\nblue")
    assert (status, out) == (0, f"{first}\n{second}\n{afresh}\n")
    assert err == "notice: the answer was cut off at 4 tokens by --tgt_length\n" * 3


def test_in_a_terminal_neither_ctrl_c_nor_an_error_ends_the_conversation(talk, prompts):
    status, out, err = talk(b"stop\n" + b"x" * 200 + b"\n\xff\ngo\n", stream=Terminal)
    assert (status, out) == (0, "\n> a\nb\\x1b\n\n> \n> \n> a\nb\\x1b\n\n> \n")
    assert "context holds 128" in err
    assert "broken character" in err
    assert prompts[-1] == ids_of("[system]S</s>[user]stop</s>[assistant]a\nb\x1b</s>[user]go</s>[assistant]")


@pytest.mark.parametrize(("line", "status"), [(b"stop", 130), (b"x" * 200, 2)], ids=["ctrl-c", "error"])
def test_with_a_pipe_both_do(talk, prompts, line, status):
    assert talk(b"a\n" + line + b"\nnever\n")[0] == status
    assert len(prompts) == (2 if line == b"stop" else 1)


def test_beams_are_refused(talk):
    status, _, err = talk(b"", "--num_beams", "2")
    assert status == 2
    assert "which beams do not" in err


def test_help_is_not_sent_to_the_model(talk, prompts):
    status, out, err = talk(b"/help\n")
    assert (status, out, prompts) == (0, "", [])
    assert "/reset starts afresh" in err


def test_a_temperature_of_zero_points_to_greedy(talk):
    status, _, err = talk(b"", "--temperature", "0")
    assert status == 2
    assert "Greedy is the default (top_k 1)" in err
