"""From the data settings to each split's cached token rows: the one sequence that every kind of data goes through.

`build_splits` is that sequence, and a `RowBuilder` holds what differs between conversations and labelled rows.
"""

import hashlib
import stat
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Protocol, TypeVar

import numpy as np

from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.source_list import Source
from paddle_trainers.console import notice, printable, progress, say
from paddle_trainers.data.batching.mixing import epoch_sizes, mixed_rows
from paddle_trainers.data.choosing import choose_files, choose_rows
from paddle_trainers.data.io.cache import RowStore, RowWriter, cached_rows, file_digest
from paddle_trainers.data.io.files import check_is_file, data_suffix
from paddle_trainers.data.io.joined import JoinedStore
from paddle_trainers.data.io.records import BadRows, counted
from paddle_trainers.data.reading import SplitFiles, SplitReader
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer

# The columns that every store has, with their `array` type codes: a row's tokens, its length before any cut, the
# `row_identity` of its content, and as JSON what a prediction repeats of it.
COMMON_COLUMNS = {"tokens": "i", "whole_length": "i", "identity": "B", "example": "B"}

Reader = TypeVar("Reader", bound=SplitReader)


@dataclass
class Split:
    """Train, dev or test: the numbers of the rows of a store that a run uses."""

    name: str
    store: RowStore
    rows: np.ndarray


@dataclass(frozen=True)
class Preparation:
    """How a dataset's rows were made. A trainer reads further rows in the same way, and records it with the run."""

    task: str
    split: str
    keys: Mapping[str, object]  # all those that shape rows
    tokenizer: TextTokenizer  # with the chat template that the rows went through


class RowBuilder(Protocol[Reader]):
    """What differs between kinds of data."""

    settings: DataSettings
    tokenizer: TextTokenizer
    columns: Mapping[str, str]  # COMMON_COLUMNS and its own
    limits: Mapping[str, int]  # the keys that cut a row, with their values

    def cache_key(self) -> object:
        """Whatever decides the rows besides the files, the tokenizer and the data settings. JSON must hold it."""

    def reader(self, files: SplitFiles) -> Reader: ...

    def write_rows(self, reader: Reader, writer: RowWriter, examples: bool) -> dict[str, object]:
        """Tokenises the rows, with their text if `examples`. What it returns joins the store's facts."""

    def describe_cuts(self, split: Split) -> str:
        """What the limits have cut; empty if nothing."""

    def align_splits(self, stores: Mapping[str, RowStore]) -> Sequence[str]:
        """Settles what all splits must share, once each has been read. Returns those to be tokenised again."""
        return ()

    def check_mix(self, stores: Mapping[str, RowStore]) -> None:
        """Refuses sources of one split whose rows cannot go together. `stores` has them by where they come from."""
        return

    def notices(self, split: Split) -> Sequence[str]:
        """What else a user should know of the split."""
        return ()


def build_splits(builder: RowBuilder, names: Sequence[str], seed: int) -> dict[str, Split]:
    """Reads, checks and tokenises `names` (of train, dev and test), and says what was found. Safe on all ranks."""
    all_files = choose_files(builder.settings, names)
    stores = tokenize_splits(builder, all_files)
    splits = {}
    for name in names:
        parts = [(files, _rows_in_use(builder, files, stores, seed)) for files in all_files if files.name == name]
        sourced = [(files.source, split) for files, split in parts if files.source and files.source.name]
        if sourced:
            builder.check_mix({files.origin: split.store for files, split in parts})
        splits[name] = _mixed(name, sourced, seed) if sourced else parts[0][1]
    report_overlap(splits)
    return splits


def _rows_in_use(builder: RowBuilder, files: SplitFiles, stores: Mapping[str, RowStore], seed: int) -> Split:
    store = stores[files.label]
    split = Split(files.name, store, choose_rows(len(store), files, builder.settings, seed))
    report_split(builder, files, split)
    report_cuts(builder, files, split)
    return split


def _mixed(name: str, parts: Sequence[tuple[Source, Split]], seed: int) -> Split:
    """Train has the sources' rows by their weights. Dev and test have each row once, a source after another."""
    store = JoinedStore({source.name: split.store for source, split in parts})
    rows = [start + split.rows for start, (_, split) in zip(store.starts, parts, strict=False)]
    if name != "train":
        return Split(name, store, np.concatenate(rows))
    sizes = epoch_sizes([len(own) for own in rows], [source.weight for source, _ in parts])
    report_mix({source.name: len(split.rows) for source, split in parts}, sizes)
    return Split(name, store, mixed_rows(rows, sizes, seed))


def report_mix(own_rows: Mapping[str, int], sizes: Sequence[int]) -> None:
    """`own_rows` counts each source's rows, and `sizes` those that it has in an epoch."""
    shares = [
        f"{source} {size / sum(sizes):.1%} (its rows x {size / own:.3g})"
        for (source, own), size in zip(own_rows.items(), sizes, strict=True)
    ]
    say(f"train: {counted(sum(sizes), 'row')} an epoch: {', '.join(shares)}")


def tokenize_splits(builder: RowBuilder, sources: Sequence[SplitFiles]) -> dict[str, RowStore]:
    """The store of each, by its label."""
    stores = {files.label: _tokenize_into_cache(builder, files) for files in sources}
    outdated = builder.align_splits(stores)
    for files in sources:
        if files.label in outdated:
            stores[files.label] = _tokenize_into_cache(builder, files)
    return stores


def _tokenize_into_cache(builder: RowBuilder, files: SplitFiles) -> RowStore:
    """The files' token rows, from the cache if content, tokenizer and settings have been seen before."""
    for path in files.paths:
        check_is_file(path)
    # With dev_fraction, train and dev are rows of one store.
    examples = files.name in ("dev", "test") or builder.settings.dev_fraction > 0
    key = {
        "files": [(file_digest(path), data_suffix(path)) for path in files.paths],
        "tokenizer": builder.tokenizer.fingerprint,
        "settings": builder.settings.for_source(files.source).cache_key(),
        "builder": [type(builder).__name__, builder.cache_key()],
        "examples": examples,
        "predict": files.predict,
    }

    def write(writer: RowWriter) -> dict[str, object]:
        reader = builder.reader(files)
        with progress("reading data", None, " rows") as bar:
            reader.on_row = bar.update
            own_facts = builder.write_rows(reader, writer, examples)
        reader.check_usable(writer.rows)
        left_out = {"bad": asdict(reader.bad), "untargeted": asdict(reader.untargeted)}
        return {"description": reader.description, **left_out, **own_facts}

    is_private = any(not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH) for path in files.paths)
    return cached_rows(key, builder.columns, write, private=is_private)


def row_identity(content: object) -> bytes:
    """Eight bytes that are the same for rows of the same content, in whichever split."""
    return hashlib.blake2b(repr(content).encode(), digest_size=8).digest()


def report_split(builder: RowBuilder, files: SplitFiles, split: Split) -> None:
    facts = split.store.facts
    used = len(split.rows)
    total = len(split.store)
    count = counted(total, "row") if used == total else f"{used:,} of {total:,} rows"
    say(printable(f"{files.label}: {count} from {files.origin} ({facts['description']})"))
    report_left_out(files.label, BadRows(**facts["bad"]), BadRows(**facts["untargeted"]))
    for text in builder.notices(split):
        notice(text)


def report_left_out(name: str, bad: BadRows, untargeted: BadRows) -> None:
    if bad.count:
        notice(f"{name}: skipped {counted(bad.count, 'bad row')}:{bad.listing()}")
    if untargeted.count:
        notice(f"{name}: left out {counted(untargeted.count, 'row')} with no target:{untargeted.listing()}")


def report_cuts(builder: RowBuilder, files: SplitFiles, split: Split) -> None:
    cuts = builder.describe_cuts(split)
    if cuts:
        limits = ", ".join(f"{key} {value}" for key, value in builder.limits.items())
        notice(f"{files.label}: {cuts} ({limits})")


def report_overlap(splits: Mapping[str, Split]) -> None:
    if "train" not in splits:
        return
    identities = {name: split.store.column("identity").view(np.uint64)[split.rows] for name, split in splits.items()}
    for name in ("dev", "test"):
        if name not in splits:
            continue
        seen = np.isin(identities[name], identities["train"]).sum()
        if seen:
            notice(f"{name}: {seen:,} of {len(identities[name]):,} rows also occur in train, which flatters scores")
