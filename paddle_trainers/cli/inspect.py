"""`paddle-trainers inspect`: show how data is read."""

import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from paddle_trainers.api.inspect import DEFAULT_ROWS, InspectedSplit, inspect_splits, mix_of
from paddle_trainers.api.inspect_settings import KEYS
from paddle_trainers.api.inspect_tokens import InspectedRow, TokenSequence
from paddle_trainers.cli import options
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.console import printable
from paddle_trainers.data.build import report_mix
from paddle_trainers.data.io.records import counted
from paddle_trainers.errors import UserError

_BAR_WIDTH = 40
_BINS = 8
_PIECE_CHARACTERS = 400
_SEQUENCES_SHOWN = 3


def main(argv: Sequence[str]) -> int:
    args = _parser().parse(argv)
    if args.json and args.model:
        raise UserError("--json prints the rows before they are tokenised. Leave out --json or --model.")
    data = args.file[0] if len(args.file) == 1 else args.file or None
    splits = inspect_splits(data, args.model, args.config, args.rows, options.flag_values(args, KEYS))
    if args.json:
        _print_json(splits)
    else:
        _print_splits(splits, "tokens" if args.model else "characters")
    return 0


def _parser() -> options.KeyParser:
    parser = options.KeyParser("paddle-trainers inspect", "Show how data is read. Without --task, its columns tell.")
    parser.add_argument(
        "file", metavar="FILE", nargs="*", help="a file, a glob, a folder or a data set; or several, as a=3 b=1"
    )
    parser.add_argument("--model", help="count in this model's tokens, and show what is cut and what is trained")
    parser.add_argument("--json", action="store_true", help="print every row as a line of JSON, and nothing else")
    parser.add_argument(
        "--rows", type=int, default=DEFAULT_ROWS, help="how many rows of each split to show (default: %(default)s)"
    )
    parser.add_argument("--config", help="take the task, the data and its settings from a config; FILE and flags win")
    parser.add_keys(FinetuneSettings, KEYS)
    parser.advice["model_name_or_path"] = "Here that is 'model'."
    parser.advice["dataset_name_or_path"] = "Give the data without a flag: inspect FILE."
    for length in range(len("--ch"), len("--chat_template")):
        parser.keep_abbreviation("--chat_template"[:length], "--chat_template")
    return parser


def _print_json(splits: Iterable[InspectedSplit]) -> None:
    checked = list(splits)  # nothing is printed of data that training would refuse
    for split in checked:
        for row in split.all_rows():
            print(_json_line(row))


def _print_splits(splits: Iterable[InspectedSplit], unit: str) -> None:
    printed = []
    for split in splits:
        _print_split(split, unit)
        printed.append(split)
    mix = mix_of(printed)
    if mix:
        report_mix({source: own for source, (own, _) in mix.items()}, [size for _, size in mix.values()])


def _print_split(split: InspectedSplit, unit: str) -> None:
    files = split.files
    print(printable(f"{files.label}: {counted(split.num_rows, 'row')} from {files.origin} ({split.description})"))
    _print_histogram(split.lengths, unit)
    if split.limits:
        limits = " and ".join(f"{key} {value}" for key, value in split.limits.items())
        print(f"  at {limits}: {split.cuts or 'nothing is cut'}")
    for number, row in enumerate(split.rows, 1):
        print(f"  row {number}: {_shortened(_json_line(row))}")
    for number, token_row in enumerate(split.token_rows, 1):
        _print_token_row(token_row, number)


def _print_token_row(row: InspectedRow, number: int) -> None:
    if row.form:
        print(f"  row {number}, {_describe_label(row)}:")
        for sequence in row.sequences[:_SEQUENCES_SHOWN]:
            print(f"    {_marked_text(sequence)}")
        if len(row.sequences) > _SEQUENCES_SHOWN:
            print(f"    and {len(row.sequences) - _SEQUENCES_SHOWN:,} more")
        return
    first, *answers = row.sequences
    print(f"  row {number}, {'scored' if answers else 'trained'} tokens in [[ ]]: {_marked_text(first)}")
    for answer in answers:
        print(f"    {answer.role}: {_marked_text(answer)}")


def _describe_label(row: InspectedRow) -> str:
    if row.label is None:
        return "no label"
    if row.form == "question":
        return "the answer in [[ ]]" if row.label else "no answer"
    if row.form == "group" and isinstance(row.label, int):
        return f"{counted(row.label, 'positive')} first"
    return f"label {_shortened(printable(json.dumps(row.label, ensure_ascii=False)))}"


def _marked_text(sequence: TokenSequence) -> str:
    pieces = [(_shortened(printable(text)), is_marked) for text, is_marked in sequence.pieces]
    return "".join(f"[[{text}]]" if is_marked else text for text, is_marked in pieces)


def _json_line(row: Mapping[str, object]) -> str:
    """With its characters as they are, unless the terminal could not show them or would act on them."""
    line = json.dumps(row, ensure_ascii=False)
    is_utf8 = (sys.stdout.encoding or "").lower() == "utf-8"
    return line if is_utf8 and printable(line) == line else json.dumps(row)


def _shortened(text: str) -> str:
    half = _PIECE_CHARACTERS // 2
    return text if len(text) <= _PIECE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _print_histogram(lengths: np.ndarray, unit: str) -> None:
    least = int(lengths.min())
    most = int(lengths.max())
    print(f"  {unit} a row: least {least:,}, median {int(np.median(lengths)):,}, most {most:,}")
    width = (most - least) // _BINS + 1
    counts = np.bincount((lengths - least) // width)
    for index, count in enumerate(counts):
        start = least + index * width
        end = min(start + width - 1, most)
        bar = "#" * math.ceil(_BAR_WIDTH * count / counts.max())
        print(f"  {start:>9,} to {end:<9,} {count:>9,} {bar}".rstrip())
