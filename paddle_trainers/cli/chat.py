"""`chat MODEL_OR_RUN`: a conversation in the terminal, or with the lines of a pipe."""

import argparse
import io
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from paddle_trainers.cli import options
from paddle_trainers.cli.generate import model_parser, printable_lines
from paddle_trainers.config.inference import CHAT_KEYS
from paddle_trainers.errors import UserError

if TYPE_CHECKING:
    from paddle_trainers.jobs.chat import ChatSession

_RESET = "/reset"
_HELP = "/help"
_HOW_TO = f"Each line is a turn. {_RESET} starts afresh, Ctrl-C stops an answer, and Ctrl-D ends."


def main(argv: list[str]) -> int:
    parser = model_parser("chat", f"Talk with a model or a finished run. {_HOW_TO}", CHAT_KEYS)
    parser.add_argument("--num_beams", type=options.flag_type(int), help=argparse.SUPPRESS)  # to say why it is refused
    args = parser.parse(argv)

    from paddle_trainers.api.chat import start_chat

    session = start_chat(args.model, options.flag_values(args, [*CHAT_KEYS, "num_beams"]))
    if isinstance(sys.stdin, io.TextIOWrapper):  # so that the session can refuse a line in another encoding
        sys.stdin.reconfigure(errors="surrogateescape")
    if sys.stdin.isatty():
        _talk_in_terminal(session)
    else:
        for line in sys.stdin:
            _take_line(session, line.rstrip("\r\n"))
    return 0


def _talk_in_terminal(session: "ChatSession") -> None:
    """A person can react to an error or to Ctrl-C, so neither ends the conversation, as it does with a pipe."""
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing, a history, and lines of any length)

    print(_HOW_TO, file=sys.stderr)
    while True:
        try:
            _take_line(session, input("\n> "))
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            continue
        except EOFError:
            print()
            return


def _take_line(session: "ChatSession", line: str) -> None:
    if line.strip() == _RESET:
        session.reset()
    elif line.strip() == _HELP:
        print(_HOW_TO, file=sys.stderr)
    elif line.strip():
        _print_answer(session, line)


def _print_answer(session: "ChatSession", text: str) -> None:
    pieces = session.stream(text)
    try:
        for piece in pieces:
            print(printable_lines(piece), end="", flush=True)
    finally:
        print(flush=True)
    answer = session.last_answer
    if answer and answer.finish_reason == "length":
        print(f"notice: the answer was cut off at {len(answer.token_ids)} tokens by --tgt_length", file=sys.stderr)
