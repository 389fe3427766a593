"""paddle-trainers inspect: show how a data file is read, before any training."""

import argparse
import json
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import groupby
from pathlib import Path

import numpy as np

from paddle_trainers.cli.config_file import read_config
from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import printable
from paddle_trainers.data.io.records import BadRows, counted
from paddle_trainers.data.io.splits import UNSPLIT, assign_unsplit, find_splits
from paddle_trainers.data.text.dataset import IGNORE_INDEX, TokenDataset
from paddle_trainers.data.text.prepare import describe_cuts, report, report_left_out, report_overlap, tokenize_splits
from paddle_trainers.data.text.shapes import Conversation, ConversationFile
from paddle_trainers.data.text.tokenizing import check_usable
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.hub import model_folder

_READING = ("columns", "data_format", "data_encoding", "data_sheet", "skip_bad_rows", "autoregressive")
_TOKENIZING = ("prompt_template", "chat_template", "src_length", "max_length")
_BAR_WIDTH, _BINS, _PIECE_CHARACTERS = 40, 8, 400


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("give true or false")
    return text.lower() == "true"


def _columns(text: str) -> dict[str, str]:
    try:
        return dict(json.loads(text) if text.lstrip().startswith("{") else (p.split("=", 1) for p in text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError('give src=question,tgt=answer or {"src": "question", ...}') from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="paddle-trainers inspect", description="Show how data is read.")
    parser.add_argument("file", metavar="FILE", help="a data file, a glob, or a folder with train, dev and test")
    parser.add_argument("--model", help="count in this model's tokens, and show what is cut and what is trained")
    parser.add_argument("--json", action="store_true", help="print every row as a line of JSON, and nothing else")
    parser.add_argument("--rows", type=int, default=3, help="how many rows of each split to show (default: 3)")
    parser.add_argument("--config", help="take the data settings from a training config; flags win")
    for setting in fields(DataSettings):
        if setting.name in _READING + _TOKENIZING:
            flag, purpose = f"--{setting.name}", setting.metadata["help"]
            if setting.type is bool:
                parser.add_argument(flag, type=_switch, nargs="?", const=True, metavar="BOOL", help=purpose)
            else:
                kind = _columns if setting.name == "columns" else int if setting.type is int else str
                parser.add_argument(flag, type=kind, help=purpose)
    return parser


def _settings(args: argparse.Namespace) -> DataSettings:
    config = read_config(args.config) if args.config else {}
    settings = DataSettings()
    for setting in fields(DataSettings):
        name = setting.name
        value = config.get(name) if getattr(args, name, None) is None else getattr(args, name)
        if name in _READING + _TOKENIZING and value is not None:
            kind = dict if name == "columns" else str if setting.default is None else type(setting.default)
            if not isinstance(value, kind):
                raise UserError(f"{args.config}: {name} must be of type {kind.__name__}, not {value!r}.")
            setattr(settings, name, value)
    if not args.model and (given := [name for name in _TOKENIZING if getattr(args, name) is not None]):
        raise UserError(f"--{given[0]} acts on tokens, so it needs --model.")
    settings.check_data_settings()
    return settings


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    if args.json and args.model:
        raise UserError("--json prints the rows before they are tokenised. Leave out --json or --model.")
    if args.rows < 0:
        raise UserError("--rows cannot be negative.")
    settings, found = _settings(args), find_splits(args.file)
    sources = {split: found[split] for split in ("train", "dev", "test", UNSPLIT) if split in found}
    if len(sources) > 1 and UNSPLIT in sources:
        sources = assign_unsplit(sources, "train")
    if args.model:
        _show_tokens(sources, settings, TextTokenizer.from_folder(model_folder(args.model, weights=False)), args.rows)
    elif args.json:
        # Nothing is printed of data that training would refuse.
        for split, files in sources.items():
            for _ in _conversations(split, files, settings, []):
                pass
        for split, files in sources.items():
            for conversation in _conversations(split, files, settings, []):
                print(_json_line(conversation))
    else:
        for split, files in sources.items():
            _show_text(split, files, settings, args.rows)
    return 0


def _json_line(conversation: Conversation) -> str:
    line = json.dumps(conversation.to_json(), ensure_ascii=False)
    is_utf8 = (sys.stdout.encoding or "").lower() == "utf-8"
    return line if is_utf8 and printable(line) == line else json.dumps(conversation.to_json())


def _conversations(split: str, files: list[Path], settings: DataSettings, formats: list[str]) -> Iterator[Conversation]:
    """The rows that training would keep. `formats` receives each file's description."""
    bad, untargeted, count = BadRows(), BadRows(), 0
    for path in files:
        file = ConversationFile(path, settings, bad, prompts=split == "test", documents=True)
        formats.append(file.description)
        for record, conversation in file:
            if conversation.has_target or split == "test":
                count += 1
                yield conversation
            else:
                untargeted.add(record.where, "no target")
    check_usable(files, settings, bad, count, untargeted.count)
    report_left_out(split, bad, untargeted)


def _show_text(split: str, files: list[Path], settings: DataSettings, shown: int) -> None:
    lengths, first, formats = array("q"), list[Conversation](), list[str]()
    for conversation in _conversations(split, files, settings, formats):
        lengths.append(len(conversation.text or "") + sum(len(turn["content"]) for turn in conversation.messages))
        if len(first) < shown:
            first.append(conversation)
    origin = files[0] if len(files) == 1 else f"{len(files)} files"
    print(printable(f"{split}: {counted(len(lengths), 'row')} from {origin} ({'; '.join(dict.fromkeys(formats))})"))
    _histogram(np.array(lengths), "characters")
    for number, conversation in enumerate(first, 1):
        print(f"  row {number}: {_shortened(_json_line(conversation))}")


def _show_tokens(sources: dict[str, list[Path]], settings: DataSettings, codec: TextTokenizer, shown: int) -> None:
    datasets = {}
    for split, store in tokenize_splits(sources, settings, codec).items():
        dataset = datasets[split] = TokenDataset(store, np.arange(len(store)), ())
        report(split, sources[split], dataset)
        _histogram(store.column("whole_length"), "tokens")
        limits = f"src_length {settings.src_length} and max_length {settings.max_length}"
        print(f"  at {limits}: {describe_cuts(dataset) or 'nothing is cut'}")
        for index in range(min(shown, len(dataset))):
            tokens = store.row("tokens", index).tolist()
            trained = [False, *(dataset[index]["labels"] != IGNORE_INDEX)]
            pieces = []
            for marked, run in groupby(zip(tokens, trained, strict=True), key=lambda pair: pair[1]):
                text = _shortened(printable(codec.decode([token for token, _ in run], special_tokens=True)))
                pieces.append(f"[[{text}]]" if marked else text)
            print(f"  row {index + 1}, trained tokens in [[ ]]: {''.join(pieces)}")
    report_overlap(datasets)


def _shortened(text: str) -> str:
    half = _PIECE_CHARACTERS // 2
    return text if len(text) <= _PIECE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _histogram(lengths: np.ndarray, unit: str) -> None:
    low, high = int(lengths.min()), int(lengths.max())
    print(f"  {unit} a row: least {low:,}, median {int(np.median(lengths)):,}, most {high:,}")
    width = (high - low) // _BINS + 1
    counts = np.bincount((lengths - low) // width)
    for index, count in enumerate(counts):
        start, bar = low + index * width, "#" * -(-_BAR_WIDTH * count // counts.max())
        print(f"  {start:>9,} to {min(start + width - 1, high):<9,} {count:>9,} {bar}".rstrip())
