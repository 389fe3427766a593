"""Hugging Face data sets. The `datasets` library reads one once, and each split is kept as JSON Lines."""

import glob
import json
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from filelock import FileLock

from paddle_trainers.data.io.cache import digest, file_digest, writing_cache
from paddle_trainers.data.io.locations import DatasetName, SplitCopy, nearest_path
from paddle_trainers.errors import UserError
from paddle_trainers.run_files import is_from_a_run
from paddle_trainers.storage import cache_folder, read_json_object, sync, write_json

if TYPE_CHECKING:
    import datasets

ONLY_SPLIT = "data"  # of a data set that was saved without splits
_TIMEOUT = 10  # seconds
_ROWS_AT_ONCE = 1000
_MEDIA = re.compile(r"'_type': '(Image|Audio|Video|Pdf|Nifti)'")


class _Copy(NamedTuple):
    """Our copy of a data set. Each file's name ends in the hash of its content."""

    commit: str
    files: dict[str, str]  # by split
    stamp: str = ""  # of a local folder, as it was when it was copied


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    if (folder / "dataset_dict.json").is_file():
        return any(folder.glob("*/*.arrow"))
    return (folder / "state.json").is_file() and any(folder.glob("*.arrow"))


def has_dataset_card(folder: Path) -> bool:
    """Whether its README.md says which files make which split."""
    card = folder / "README.md"
    if not card.is_file():
        return False
    with card.open(encoding="utf-8", errors="replace") as stream:
        start = stream.read(2**20)
    return start.startswith("---") and "\nconfigs:" in start.partition("\n---")[0]


def is_cached(dataset: DatasetName) -> bool:
    return _index(dataset).exists()


def split_files(dataset: DatasetName) -> dict[str, list[Path]]:
    """By the data set's own names of its splits. Without a revision, a name on the Hub means the copy that we have."""
    index = _index(dataset)
    folder = index.parent
    with writing_cache(folder.parent):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            copy = _read_index(index)
            is_pinned = copy is not None and dataset.revision in (None, copy.commit)
            commit = copy.commit if copy and is_pinned else _commit_of(dataset)
            stamp = _stamp(Path(dataset.path)) if dataset.is_local else ""
            if copy is None or (copy.commit, copy.stamp) != (commit, stamp) or not _is_intact(copy, folder):
                copy = _make_copy(dataset, commit, folder)._replace(stamp=stamp)
                write_json(index, copy._asdict())
    return {split: [_named_copy(folder / name, dataset, split)] for split, name in copy.files.items()}


def _named_copy(path: Path, dataset: DatasetName, split: str) -> SplitCopy:
    copy = SplitCopy(path)
    copy.original = str(dataset) if split == ONLY_SPLIT else f"{dataset}, split {split}"
    return copy


def _stamp(folder: Path) -> str:
    """Changes when any of the folder's files does."""
    paths = [folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True))]
    stats = {path.absolute(): path.stat() for path in paths if path.is_file() and not is_from_a_run(path)}
    return digest([(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()])


def _index(dataset: DatasetName) -> Path:
    path = Path(dataset.path).resolve() if dataset.is_local else Path(dataset.path)
    folder = cache_folder("datasets") / f"{path.name[:64]}-{digest([str(path), dataset.subset])[:8]}"
    return folder / f"{digest(dataset.revision or 'main')[:16]}.json"


def _read_index(index: Path) -> _Copy | None:
    try:
        return _Copy(**read_json_object(index))
    except (UserError, TypeError):
        return None


def _is_intact(copy: _Copy, folder: Path) -> bool:
    files = {split: folder / name for split, name in copy.files.items()}
    return all(path.is_file() and path.name == _file_name(split, path) for split, path in files.items())


def _file_name(split: str, content: Path) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', split)}-{file_digest(content)[:16]}.jsonl"


def _commit_of(dataset: DatasetName) -> str:
    """Given a commit, `datasets` asks no other service than the Hub itself, and takes all files from that commit."""
    if dataset.is_local:
        return "local"
    from huggingface_hub import HfApi

    try:
        commit = HfApi().dataset_info(dataset.path, revision=dataset.revision, timeout=_TIMEOUT).sha
        if not re.fullmatch("[0-9a-f]{40}", commit or ""):
            raise OSError("it names no commit")
    except (OSError, ValueError) as error:
        reason = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
        raise UserError(
            f"The data {dataset.path!r} is not a file or folder here, and could not be fetched from the Hugging Face "
            f"Hub ({reason[:200]}).{nearest_path(Path(dataset.path))} Check the name, the revision and the network; "
            "a private or gated data set needs HF_TOKEN."
        ) from error
    return str(commit)


def _make_copy(dataset: DatasetName, commit: str, folder: Path) -> _Copy:
    files = {}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for split, rows in _load(dataset, commit, scratch).items():
            written = Path(scratch) / "rows.jsonl"
            _write_rows(dataset, rows, written)
            files[str(split)] = f"{commit}/{_file_name(split, written)}"
            (folder / commit).mkdir(exist_ok=True)
            sync(written)
            written.replace(folder / files[split])
    return _Copy(commit, files)


def _load(dataset: DatasetName, commit: str, scratch: str) -> Mapping[str, "datasets.Dataset"]:
    import datasets

    # Not `datasets.load_dataset`, which PaddleNLP replaces with one that runs a data set's code.
    from datasets.load import load_dataset, load_from_disk

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to another host
    hides_bars = datasets.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hides_bars:
        datasets.disable_progress_bars()
    try:
        if dataset.is_local and dataset.subset is None and is_saved_dataset(Path(dataset.path)):
            loaded = load_from_disk(dataset.path)
        else:
            # A folder's whole path, since `datasets` takes a name such as `json` for one of its readers.
            path = str(Path(dataset.path).resolve()) if dataset.is_local else dataset.path
            revision = None if dataset.is_local else commit
            loaded = load_dataset(path, dataset.subset, revision=revision, cache_dir=scratch, trust_remote_code=False)
    except Exception as error:  # It meets a bad data set with whatever its readers happen to raise.
        reason = " ".join(str(error.__cause__ or error).partition("Example of usage")[0].split())
        raise UserError(
            f"The data set {dataset.path} cannot be read ({reason[:500]}). A subset is chosen as "
            f"{dataset.path}:SUBSET, and a data set's own code is never run."
        ) from error
    finally:
        if hides_bars:
            datasets.enable_progress_bars()
    return loaded if isinstance(loaded, dict) else {ONLY_SPLIT: loaded}


def _write_rows(dataset: DatasetName, rows: "datasets.Dataset", path: Path) -> None:
    with path.open("w", encoding="utf-8") as stream:
        for row in plain_rows(f"the data set {dataset.path}", rows):
            stream.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")


def plain_rows(name: str, rows: "datasets.Dataset") -> Iterator[dict[str, object]]:
    """As a file would hold them. `name` is for messages."""
    for column, feature in rows.features.to_dict().items():
        if _MEDIA.search(repr(feature)):
            raise UserError(
                f"In {name} there are images or other media in {column!r}, and only text can be trained. "
                "Save its other columns to a file, and name that."
            )
    for batch in rows.iter(_ROWS_AT_ONCE):
        columns = [[_plain(value, rows.features[column]) for value in values] for column, values in batch.items()]
        for values in zip(*columns, strict=True):
            yield dict(zip(batch, values, strict=True))


def _plain(value: object, feature: object) -> object:
    """A class by its name, and an object without the fields that only other rows have."""
    if isinstance(value, list):
        return [_plain(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict):
        features = feature if isinstance(feature, dict) else {}
        return {name: _plain(item, features.get(name)) for name, item in value.items() if item is not None}
    class_names = getattr(feature, "names", None)
    if isinstance(value, int) and class_names and value < len(class_names):
        return class_names[value] if value >= 0 else None  # -1 stands for no label
    if isinstance(value, float) and getattr(feature, "dtype", None) == "float32":
        return float(str(np.float32(value)))  # or 0.1 would be 0.10000000149
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value
