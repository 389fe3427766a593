"""Recognises the data of a run of release 0.1.0, though its rows may now tokenise differently. Imports no Paddle."""

import re
from collections.abc import Mapping
from datetime import date, timedelta
from pathlib import Path

from paddle_trainers.checkpoint.manifest import MANIFEST, SETTINGS_FILE, read_manifest
from paddle_trainers.console import notice
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.storage import read_json_object

# Of the rules by which rows become tokens. A manifest has it as `data_rules`; that of release 0.1.0 has none.
DATA_RULES = 2
_DATA_FACTS = ("train_data", "train_rows")


def identity_today(saved: Path, dataset: object) -> Mapping[str, object]:
    """The identity that a folder records, less what it says of the data if only the rules have changed since."""
    manifest = read_manifest(saved)
    identity = manifest["run"]
    released = getattr(dataset, "released", None)
    fingerprint = identity.get("train_data")
    if released is None or "data_rules" in manifest or fingerprint in (None, getattr(dataset, "fingerprint", None)):
        return identity
    if not released.had(fingerprint, TextTokenizer.from_folder(saved), _likely_days(saved)):
        return identity
    notice(
        "The run began under release 0.1.0. Its data is the same, but some rows now tokenise differently, so it goes "
        "on with the new tokens and differs from an unbroken run."
    )
    return {name: value for name, value in identity.items() if name not in _DATA_FACTS}


def _likely_days(saved: Path) -> list[str]:
    """On which a template may have dated the rows. PaddleNLP's default `logging_dir` has the day of the run's start."""
    written = date.fromtimestamp((saved / MANIFEST).stat().st_mtime)
    last_year = [written - timedelta(days) for days in range(-1, 365)]
    logging_dir = str(read_json_object(saved / SETTINGS_FILE).get("logging_dir"))
    started = [day for day in last_year if re.search(day.strftime(r"%b%d_\d\d-"), logging_dir)]
    return [day.isoformat() for day in dict.fromkeys([*started, *last_year[:4]])]
