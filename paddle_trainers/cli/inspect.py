"""paddle-trainers inspect: show how data is read, through the readers and builders that training uses."""

import argparse
import json
import math
import sys
from array import array
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from paddle_trainers.api.settings.given import config_values
from paddle_trainers.api.settings.preference_keys import with_preference_keys
from paddle_trainers.checkpoint.model_folders import base_model_of, config_of, tokenizer_folder
from paddle_trainers.cli import options
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.keys import Effect, keys_with
from paddle_trainers.config.source_list import Source, sources_in
from paddle_trainers.config.task_names import LANGUAGE_MODEL_TASKS, PREFERENCE_TASKS
from paddle_trainers.console import notice, printable
from paddle_trainers.data import build
from paddle_trainers.data.batching.mixing import epoch_sizes
from paddle_trainers.data.choosing import files_of_every_split
from paddle_trainers.data.io.records import BadRows, counted
from paddle_trainers.data.labelled.reading import LabelledReader, likely_task
from paddle_trainers.data.labelled.store import LabelledBuilder, TaskSplit
from paddle_trainers.data.preferences.builder import PreferenceBuilder
from paddle_trainers.data.preferences.dataset import prompt_and_answers
from paddle_trainers.data.preferences.reading import PreferenceReader, has_pair_columns, preference_task
from paddle_trainers.data.reading import CommonRecord, SplitFiles, SplitReader
from paddle_trainers.data.text.builder import CausalLMBuilder
from paddle_trainers.data.text.reading import ConversationFile, ConversationReader
from paddle_trainers.data.text.seq2seq import Seq2SeqBuilder, Seq2SeqReader
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.row_layout import row_layout
from paddle_trainers.models.config import context_length
from paddle_trainers.models.families import family_of
from paddle_trainers.models.head_spec import heads_in
from paddle_trainers.models.hub import model_folder
from paddle_trainers.storage import read_json_object

_KEYS = keys_with(FinetuneSettings, Effect.READING | Effect.TOKENIZING)
_SOURCES_KEY = "dataset_name_or_path"
# With one of these, a `question` is a labelled row's, though a language model's shape fits too.
_LABEL_COLUMNS = {"answers", "answer_start", "is_impossible", "positives", "negatives", "documents", "score"}
_PREFERENCE_COLUMNS = {"chosen", "sort"}
_BAR_WIDTH = 40
_BINS = 8
_PIECE_CHARACTERS = 400
_SEQUENCES_SHOWN = 3


def main(argv: Sequence[str]) -> int:
    args = _parser().parse(argv)
    _check_arguments(args)
    splits = [files for source in _sources(args) for files in files_of_every_split(source)]
    model = model_folder(args.model, weights=False) if args.model else None
    settings = _settings(args, splits[0], model)
    if args.json:
        _print_json([_reader(files, settings) for files in splits])
    elif model:
        _show_mix(splits, _show_tokens(_builder(settings, model), splits, args.rows))
    else:
        _show_mix(splits, [_show_text(_reader(files, settings), args.rows) for files in splits])
    return 0


def _parser() -> options.KeyParser:
    parser = options.KeyParser("paddle-trainers inspect", "Show how data is read. Without --task, its columns tell.")
    parser.add_argument(
        "file", metavar="FILE", nargs="*", help="a file, a glob, a folder or a data set; or several, as a=3 b=1"
    )
    parser.add_argument("--model", help="count in this model's tokens, and show what is cut and what is trained")
    parser.add_argument("--json", action="store_true", help="print every row as a line of JSON, and nothing else")
    parser.add_argument("--rows", type=int, default=3, help="how many rows of each split to show (default: 3)")
    parser.add_argument("--config", help="take the task, the data and its settings from a config; FILE and flags win")
    parser.add_keys(FinetuneSettings, _KEYS)
    for length in range(len("--ch"), len("--chat_template")):
        parser.keep_abbreviation("--chat_template"[:length], "--chat_template")
    return parser


def _check_arguments(args: argparse.Namespace) -> None:
    if args.json and args.model:
        raise UserError("--json prints the rows before they are tokenised. Leave out --json or --model.")
    if args.rows < 0:
        raise UserError("--rows cannot be negative.")
    token_flags = list(options.flag_values(args, keys_with(FinetuneSettings, Effect.TOKENIZING)))
    if token_flags and not args.model:
        raise UserError(f"--{token_flags[0]} acts on tokens, so it needs --model.")


def _configured(args: argparse.Namespace, names: Collection[str]) -> dict:
    """The config's values of these keys, as `finetune` reads them."""
    return config_values(args.config, FinetuneSettings, names, with_preference_keys) if args.config else {}


def _sources(args: argparse.Namespace) -> list[Source]:
    """Those of the command line, or else the config's. One that the config has too is read as it says there."""
    config = _configured(args, [_SOURCES_KEY])
    configured = sources_in(config.get(_SOURCES_KEY))
    sources = configured
    if args.file:
        given = sources_in(args.file[0] if len(args.file) == 1 else args.file)
        sources = [_as_configured(source, configured) for source in given]
    if not sources:
        raise UserError(f"There is no data to show. Give a FILE, or a --config that has {_SOURCES_KEY}.")
    flags = options.flag_values(args, _KEYS)
    return [_without_keys(source, flags) for source in sources]


def _as_configured(source: Source, configured: Sequence[Source]) -> Source:
    for entry in configured:
        if Path(entry.path).resolve() == Path(source.path).resolve():
            return replace(source, splits=source.splits or entry.splits, reading={**entry.reading, **source.reading})
    return source


def _without_keys(source: Source, names: Collection[str]) -> Source:
    return replace(source, reading={name: value for name, value in source.reading.items() if name not in names})


def _settings(args: argparse.Namespace, first_split: SplitFiles, model: Path | None) -> FinetuneSettings:
    """The flags over the config. Where the task is not the config's own, its keys for other tasks are left out."""
    config = _configured(args, _KEYS)
    flags = options.flag_values(args, _KEYS)
    task = flags.get("task", config.get("task"))
    if task is None:
        task = _detect_task(first_split, DataSettings.of(FinetuneSettings(**config | flags)), model)
    if task != config.get("task", FinetuneSettings.task):
        config = {name: value for name, value in config.items() if _KEYS[name].serves_task(task)}
    settings = FinetuneSettings(**config | flags)
    settings.task = task
    settings.check()
    return settings


def _detect_task(files: SplitFiles, settings: DataSettings, model: Path | None) -> str:
    """A language model's if the first file has one of its shapes, or else the task whose labelled rows it has."""
    path = files.paths[0]
    settings = settings.for_source(files.source)
    task = None
    try:
        file = ConversationFile(path, settings, BadRows(), predict=files.predict)
    except UserError:
        task = preference_task(path, settings) or likely_task(path, settings)
        if task is None and has_pair_columns(path, settings):
            task = "dpo"  # whose reader says what is wrong with the rows
        if task is None:
            raise
    else:
        if _PREFERENCE_COLUMNS.intersection(file.unused):
            task = preference_task(path, settings)
        elif file.shape.secondary and _LABEL_COLUMNS.intersection(file.unused):
            task = likely_task(path, settings)
    if task is not None:
        notice(f"the columns are those of task={task}. --task reads them for another.")
        return task
    return "seq2seq" if model and _is_encoder_decoder(model) else "causal_lm"


def _is_encoder_decoder(model: Path) -> bool:
    """A causal model's rows need only its tokenizer, so its config may be missing, or one that we cannot train."""
    base_name = base_model_of(model)
    if base_name is not None:
        return _is_encoder_decoder(model_folder(base_name, weights=False))
    path = model / "config.json"
    return path.is_file() and family_of(read_json_object(path)).is_encoder_decoder


def _reader(files: SplitFiles, settings: FinetuneSettings) -> SplitReader:
    if settings.task == "seq2seq":
        return Seq2SeqReader(files, settings)
    if settings.task in LANGUAGE_MODEL_TASKS:
        return ConversationReader(files, settings)
    if settings.task in PREFERENCE_TASKS:
        return PreferenceReader(files, settings, settings.task)
    return LabelledReader(files, settings, settings.task, settings.label_separator)


def _builder(settings: FinetuneSettings, model: Path) -> build.RowBuilder:
    tokenizer = TextTokenizer.from_folder(tokenizer_folder(str(model)))
    if settings.task == "seq2seq":
        return Seq2SeqBuilder(settings, tokenizer, context_length(config_of(str(model))))
    if settings.task in LANGUAGE_MODEL_TASKS:
        return CausalLMBuilder(settings, tokenizer)
    if settings.task in PREFERENCE_TASKS:
        return PreferenceBuilder(settings, tokenizer, settings.task, settings.max_pair_length)
    config = config_of(str(model))
    heads, active = heads_in(config, model)
    return LabelledBuilder(settings, tokenizer, row_layout(settings, config, heads.get(active)))


def _print_json(readers: Sequence[SplitReader]) -> None:
    # Nothing is printed of data that training would refuse.
    for reader in readers:
        _finish_pass(reader, sum(1 for _ in reader))
    for reader in readers:
        for _, row in reader:
            print(_json_line(row))


def _show_mix(splits: Sequence[SplitFiles], row_counts: Sequence[int]) -> None:
    trained = [
        (files.source, count)
        for files, count in zip(splits, row_counts, strict=True)
        if files.name == "train" and files.source and files.source.name and files.source.weight != 0
    ]
    if trained:
        sizes = epoch_sizes([count for _, count in trained], [source.weight for source, _ in trained])
        build.report_mix({source.name: count for source, count in trained}, sizes)


def _show_text(reader: SplitReader, rows_shown: int) -> int:
    """Returns the number of rows."""
    lengths = array("q")
    first_rows: list[CommonRecord] = []
    for _, row in reader:
        lengths.append(row.characters)
        if len(first_rows) < rows_shown:
            first_rows.append(row)
    _finish_pass(reader, len(lengths))
    files = reader.files
    print(printable(f"{files.label}: {counted(len(lengths), 'row')} from {files.origin} ({reader.description})"))
    _print_histogram(np.array(lengths), "characters")
    for number, row in enumerate(first_rows, 1):
        print(f"  row {number}: {_shortened(_json_line(row))}")
    return len(lengths)


def _finish_pass(reader: SplitReader, kept_rows: int) -> None:
    reader.check_usable(kept_rows)
    build.report_left_out(reader.files.label, reader.bad, reader.untargeted)
    for text in reader.notices if isinstance(reader, ConversationReader) else ():
        notice(f"{reader.files.label}: {text}")


def _show_tokens(builder: build.RowBuilder, sources: Sequence[SplitFiles], rows_shown: int) -> list[int]:
    """Returns the number of rows of each."""
    stores = build.tokenize_splits(builder, sources)
    splits = {
        files.label: build.Split(files.name, stores[files.label], np.arange(len(stores[files.label])))
        for files in sources
    }
    limits = " and ".join(f"{key} {value}" for key, value in builder.limits.items())
    printers = {LabelledBuilder: _print_labelled_row, PreferenceBuilder: _print_preference_row}
    print_row = printers.get(type(builder), _print_text_row)
    for files in sources:
        split = splits[files.label]
        build.report_split(builder, files, split)
        _print_histogram(split.store.column("whole_length"), "tokens")
        print(f"  at {limits}: {builder.describe_cuts(split) or 'nothing is cut'}")
        for row in split.rows[:rows_shown]:
            print_row(split, row, builder.tokenizer)
    for _, of_one_source in groupby(sources, key=lambda files: files.source):
        build.report_overlap({files.name: splits[files.label] for files in of_one_source})
    return [len(split.rows) for split in splits.values()]


def _print_text_row(split: build.Split, row: int, tokenizer: TextTokenizer) -> None:
    tokens = split.store.row("tokens", row)
    # A row's first token is never predicted.
    trained = [(max(start, 1), end) for start, end in split.store.row("trained", row).reshape(-1, 2)]
    print(f"  row {row + 1}, trained tokens in [[ ]]: {_marked_text(tokens, trained, tokenizer)}")


def _print_preference_row(split: build.Split, row: int, tokenizer: TextTokenizer) -> None:
    prompt, *answers = prompt_and_answers(split.store, row)
    names = ("rejected", "chosen") if len(answers) == 2 else ("undesirable", "desirable")
    print(f"  row {row + 1}, scored tokens in [[ ]]: {_marked_text(prompt, [], tokenizer)}")
    for answer, desirable in zip(answers, split.store.row("desirable", row), strict=True):
        print(f"    {names[desirable]}: {_marked_text(answer, [(0, len(answer))], tokenizer)}")


def _print_labelled_row(whole: build.Split, row: int, tokenizer: TextTokenizer) -> None:
    """The label, then the row's first sequences. An answer is marked in the windows that hold it."""
    split = TaskSplit(whole.name, whole.store, whole.rows)
    sequences = split.sequences("tokens", row)
    answers = split.store.row("answer", row).reshape(-1, 2)
    print(f"  row {row + 1}, {_describe_label(split, row)}:")
    for number, tokens in enumerate(sequences[:_SEQUENCES_SHOWN]):
        spans = [(first, last + 1) for first, last in answers[number : number + 1] if first >= 0]
        print(f"    {_marked_text(tokens, spans, tokenizer)}")
    if len(sequences) > _SEQUENCES_SHOWN:
        print(f"    and {len(sequences) - _SEQUENCES_SHOWN:,} more")


def _describe_label(split: TaskSplit, row: int) -> str:
    label = split.label(row)
    if label is None:
        return "no label"
    if split.form == "question":
        return "the answer in [[ ]]" if label else "no answer"
    if split.form == "group" and isinstance(label, int):
        return f"{counted(label, 'positive')} first"
    return f"label {_shortened(printable(json.dumps(label, ensure_ascii=False)))}"


def _marked_text(tokens: np.ndarray, spans: Sequence[tuple[int, int]], tokenizer: TextTokenizer) -> str:
    """The tokens as text, with each span of positions in [[ ]]."""
    marked = np.zeros(len(tokens), bool)
    for start, end in spans:
        marked[start:end] = True
    pieces = []
    for is_marked, positions in groupby(range(len(tokens)), key=lambda position: marked[position]):
        text = _shortened(printable(tokenizer.decode(tokens[list(positions)], special_tokens=True)))
        pieces.append(f"[[{text}]]" if is_marked else text)
    return "".join(pieces)


def _json_line(row: CommonRecord) -> str:
    """With its characters as they are, unless the terminal could not show them or would act on them."""
    line = json.dumps(row.to_json(), ensure_ascii=False)
    is_utf8 = (sys.stdout.encoding or "").lower() == "utf-8"
    return line if is_utf8 and printable(line) == line else json.dumps(row.to_json())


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
