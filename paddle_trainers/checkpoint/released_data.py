"""Recognises the data of a run of release 0.1.0, though its rows may now read differently. Imports no Paddle.

That release knew its data only by a hash of the tokens. Replaying its rules proves that data is the same, wherever the
files now are. No replay is complete, so data also counts as the same if nothing shows a change: neither the settings,
nor the number of rows, nor the files' times. If both fail, `data_is_unchanged` gives the user the last word.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Protocol, runtime_checkable

from paddle_trainers.checkpoint.manifest import MANIFEST, SETTINGS_FILE, differences, read_manifest
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.keys import Effect, keys_of, keys_with
from paddle_trainers.console import notice
from paddle_trainers.data.choosing import choose_files
from paddle_trainers.data.former_rows import FormerRows, Rows
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object

# Of the rules by which rows become tokens. A manifest has it as `data_rules`; that of release 0.1.0 has none.
DATA_RULES = 2
_DATA_FACTS = ("train_data", "train_rows")
_DATA_KEYS = (
    {*keys_of(DataSettings), *keys_with(FinetuneSettings, Effect.READING | Effect.TOKENIZING)}
    | {"tokenizer_name_or_path", "max_negatives", "max_score"}
) - {"lazy", "max_eval_samples", "problem_type"}


@runtime_checkable
class _Replayable(Rows, Protocol):
    released: FormerRows | None


@dataclass
class ReleasedRun:
    """What the release left in a folder."""

    folder: Path
    fingerprint: str  # or its start
    tokenizer: TextTokenizer
    rows: int | None = None
    logging_dir: str = ""

    def rows_of(self, today: Rows, former: FormerRows, changes: list[str], *, vouched: bool) -> int:
        """How many rows the run had. Refuses data that may not be its own. `changes` are those of the settings."""
        replay = today
        if former.has_tokenizer(self.tokenizer):
            for replay in former.replays(self.tokenizer, self._likely_days()):
                if replay.fingerprint.startswith(self.fingerprint):
                    _announce("Its data is the same")
                    return len(replay)
        else:
            changes = [*changes, "the tokenizer or the chat template is another"]

        doubts = [*changes, *self._newer_files(former.settings)]
        if self.rows not in (None, len(today), len(replay)):
            doubts.append(f"train_rows was {self.rows} and is now {len(today)}")
        if doubts and not vouched:
            raise UserError(
                f"{self.folder} is from release 0.1.0, and its data seems to have changed: train_data was "
                f"{self.fingerprint[:16]!r} and is now {today.fingerprint[:16]!r}; {'; '.join(doubts)}. If the data is "
                "the same, as after a copy, set data_is_unchanged, and the run goes on where it was. Otherwise "
                "restore what changed, choose another output_dir, or set overwrite_output_dir to start anew."
            )
        _announce("data_is_unchanged is set" if doubts else "By the files' times its data is the same")
        return len(replay)

    def _newer_files(self, settings: DataSettings) -> list[str]:
        read_by = min(self._written(), self._started() or datetime.max)
        paths = [path for files in choose_files(settings, ["train"]) for path in files.paths]
        newer = [path for path in paths if _time_of(path) > read_by]
        return [f"{path} was written after the run began" for path in newer[:3]]

    def _written(self) -> datetime:
        return _time_of(self.folder / MANIFEST)

    def _last_year(self) -> list[date]:
        written = self._written().date()
        return [written - timedelta(days) for days in range(-1, 365)]

    def _started(self) -> datetime | None:
        """PaddleNLP's default `logging_dir` has it, without the year. Unlike a file's time, it survives a copy."""
        for day in self._last_year():
            found = re.search(day.strftime(r"%b%d_([01]\d|2[0-3])-([0-5]\d)-([0-5]\d)"), self.logging_dir)
            if found:
                hour, minute, second = map(int, found.groups())
                return datetime(day.year, day.month, day.day, hour, minute, second, microsecond=999_999)
        return None

    def _likely_days(self) -> list[str]:
        """On which a template may have dated the rows."""
        started = self._started()
        days = [started.date()] if started else []
        return [day.isoformat() for day in dict.fromkeys(days + self._last_year()[:4])]


def identity_today(saved: Path, dataset: object, settings: Mapping[str, object]) -> Mapping[str, object]:
    """The identity that a folder records, less what it says of the data if only the rules have changed since."""
    manifest = read_manifest(saved)
    identity = manifest["run"]
    fingerprint = identity.get("train_data")
    if "data_rules" in manifest or not isinstance(dataset, _Replayable) or dataset.released is None:
        return identity
    if fingerprint in (None, dataset.fingerprint):
        return identity
    recorded = read_json_object(saved / SETTINGS_FILE)
    tokenizer = TextTokenizer.from_folder(saved)
    run = ReleasedRun(saved, fingerprint, tokenizer, identity.get("train_rows"), str(recorded.get("logging_dir")))
    changes = differences(_data_settings(recorded), _data_settings(settings))
    run.rows_of(dataset, dataset.released, changes, vouched=bool(settings.get("data_is_unchanged")))
    return {name: value for name, value in identity.items() if name not in _DATA_FACTS}


def _data_settings(settings: Mapping[str, object]) -> dict[str, object]:
    """To `differences`, None would mean unknown."""
    return {name: "unset" if value is None else value for name, value in settings.items() if name in _DATA_KEYS}


def _time_of(path: Path) -> datetime:
    return datetime.fromtimestamp(path.stat().st_mtime)


def _announce(evidence: str) -> None:
    notice(
        f"The run began under release 0.1.0. {evidence}, but some rows now tokenise differently, so it goes on with "
        "the new tokens and differs from an unbroken run."
    )
