"""From the data settings to each split's cached rows, for the tasks whose labels belong to a row."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice, printable, progress, say
from paddle_trainers.data.batching.plan import chunks
from paddle_trainers.data.io.cache import RowStore, RowWriter, cached_rows, file_digest
from paddle_trainers.data.io.files import check_is_file, data_suffix
from paddle_trainers.data.io.records import BadRows, RowError, counted, read_options
from paddle_trainers.data.labelled.records import TaskFile, TaskRow
from paddle_trainers.data.labelled.tokenizing import EncodedRow, RowTokenizer, TaskLayout
from paddle_trainers.data.text.prepare import choose_files, choose_rows, report_left_out, report_overlap
from paddle_trainers.data.text.tokenizing import check_usable
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError

_COLUMNS = {"tokens": "i", "types": "B", "lengths": "i", "answer": "i", "cut": "B"}
_COLUMNS |= dict.fromkeys(("label", "identity", "example"), "B")
_ROWS_AT_ONCE = 256


@dataclass
class TaskSplit:
    """Some rows of a store."""

    name: str
    store: RowStore
    rows: np.ndarray

    @property
    def shape(self) -> str:
        return self.store.facts["shape"]

    def read(self, column: str, row: int) -> Any:
        return json.loads(self.store.row(column, row).tobytes())

    def labels(self) -> Iterator[Any]:
        """Of the rows that have one."""
        return (label for row in self.rows if (label := self.read("label", row)) is not None)


def _add(writer: RowWriter, row: TaskRow, encoded: EncodedRow, examples: bool) -> None:
    example = {"shown": row.shown, "windows": encoded.windows} if examples else None
    writer.add(
        tokens=np.concatenate([x.ids for x in encoded.sequences]).tolist(),
        types=np.concatenate([x.types for x in encoded.sequences]).tolist(),
        lengths=[len(x.ids) for x in encoded.sequences],
        answer=[position for pair in encoded.positions or () for position in pair],
        cut=[encoded.cut],
        label=json.dumps(row.label).encode(),
        identity=hashlib.blake2b(repr((row.first, row.others)).encode(), digest_size=8).digest(),
        example=json.dumps(example, ensure_ascii=False).encode(),
    )


def _write_rows(
    files: Sequence[Path],
    settings: DataSettings,
    encoder: RowTokenizer,
    writer: RowWriter,
    *,
    examples: bool,
    predict: bool,
) -> dict[str, Any]:
    bad, unlabelled, layout = BadRows(), BadRows(), encoder.layout
    opened: list[TaskFile] = []
    with progress("reading data", None, " rows") as bar:
        for path in files:
            opened.append(file := TaskFile(path, layout.task, settings, layout.label_separator, bad))
            if file.shape != opened[0].shape:
                raise UserError(f"{path} has other fields than {files[0]}. Give all files of a split the same ones.")
            for chunk in chunks(file, _ROWS_AT_ONCE):
                for (where, row), inputs in zip(chunk, encoder.tokenize([row for _, row in chunk]), strict=True):
                    try:
                        if row.label is None and not predict:
                            unlabelled.add(where, "no label")
                        else:
                            _add(writer, row, encoder.fit(row, inputs), examples)
                    except RowError as error:
                        bad.add(where, error)
                bar.update(len(chunk))
    if unlabelled.count and not (writer.rows or bad.count):
        raise UserError(
            f"No row of {files[0]} has a label ({opened[0].description}). Add labels, or say with columns which field "
            "holds them. Rows without labels serve only do_predict."
        )
    check_usable(files, settings, bad, writer.rows, unlabelled.count)
    formats = list(dict.fromkeys(file.description for file in opened))
    return {"shape": opened[0].shape, "formats": formats, "bad": asdict(bad), "unlabelled": asdict(unlabelled)}


def _store(
    files: Sequence[Path], split: str, settings: DataSettings, layout: TaskLayout, codec: TextTokenizer
) -> RowStore:
    for file in files:
        check_is_file(file)
    use = {"examples": split != "train" or settings.dev_fraction > 0, "predict": split == "test"}
    reading = [asdict(read_options(settings)), settings.columns, settings.skip_bad_rows]
    key = [[(file_digest(file), data_suffix(file)) for file in files], codec.fingerprint, reading, asdict(layout), use]
    return cached_rows(key, _COLUMNS, lambda to: _write_rows(files, settings, RowTokenizer(layout, codec), to, **use))


def read_splits(
    settings: DataSettings, layout: TaskLayout, codec: TextTokenizer, splits: Sequence[str], seed: int
) -> dict[str, TaskSplit]:
    """Read, check and tokenise `splits` (of train, dev and test), and say what was found. Safe on all ranks at once."""
    found: dict[str, Any] = {}
    for name, files in choose_files(settings, splits).items():
        store = _store(files, name, settings, layout, codec)
        rows = choose_rows(len(store), name, settings, seed)
        found[name], origin = TaskSplit(name, store, rows), files[0] if len(files) == 1 else f"{len(files)} files"
        share = counted(len(store), "row") if len(rows) == len(store) else f"{len(rows):,} of {len(store):,} rows"
        say(printable(f"{name}: {share} from {origin} ({'; '.join(store.facts['formats'])})"))
        report_left_out(name, BadRows(**store.facts["bad"]), BadRows(**store.facts["unlabelled"]))
        if cut := int(store.column("cut")[rows].sum()):
            notice(f"{name}: {counted(cut, 'row')} lost the end of a text (max_length {layout.max_length})")
    report_overlap(found)
    return found
