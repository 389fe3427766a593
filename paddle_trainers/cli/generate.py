"""`generate MODEL_OR_RUN --prompt TEXT` or `--input FILE`: try a result."""

import json
from collections.abc import Iterable
from pathlib import Path

from paddle_trainers.api.generate import generate_records
from paddle_trainers.cli import options
from paddle_trainers.config.inference import GENERATE_KEYS, InferenceSettings
from paddle_trainers.console import printable


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    values = options.flag_values(args, GENERATE_KEYS)
    if args.input is None:
        (record,) = generate_records(args.model, [args.prompt], values)
        print(printable_lines(record["output"]), flush=True)
        return 0
    for record in generate_records(args.model, args.input, values):
        print(json.dumps(record, ensure_ascii=False), flush=True)
    return 0


def printable_lines(text: str) -> str:
    return "\n".join(printable(line) for line in text.split("\n"))


def model_parser(command: str, description: str, keys: Iterable[str]) -> options.KeyParser:
    """For a command that takes a model and some of the keys of `InferenceSettings`."""
    parser = options.KeyParser(prog=f"paddle-trainers {command}", description=description)
    parser.add_argument("model", metavar="MODEL_OR_RUN", help="a hub name, a model folder, a run or a checkpoint")
    parser.add_keys(InferenceSettings, keys)
    parser.advice["model_name_or_path"] = f"Give the model without a flag: {command} MODEL_OR_RUN."
    parser.advice["model"] = parser.advice["model_name_or_path"]
    parser.advice["torch_dtype"] = "Here that is 'dtype'."
    return parser


def _parser() -> options.KeyParser:
    description = "Write text with a model. A finished run brings its own prompt template, lengths and beam search."
    parser = model_parser("generate", description, GENERATE_KEYS)
    source = parser.add_argument_group("what to answer").add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="one prompt; prints the text that follows it")
    source.add_argument(
        "--input", type=Path, metavar="FILE", help="a data file or one prompt a line; prints JSON Lines"
    )
    for length in range(len("--c"), len("--chat_template")):
        parser.keep_abbreviation("--chat_template"[:length], "--chat_template")
    return parser
