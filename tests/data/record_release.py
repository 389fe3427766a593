"""Made release_0.1.0.json: the fingerprints that commit 43d2761 gave the data of release_cases.py.

In a checkout of that commit, with this one's tests/ in the place of its own: python -m tests.data.record_release
"""

import datetime
import json
import tempfile
from pathlib import Path

from paddle_trainers.data.codec import Codec
from paddle_trainers.data.pair_rows import prepare_pairs
from paddle_trainers.data.prepare import prepare
from paddle_trainers.data.settings import DataSettings
from tests.data.release_cases import RECORDED, RUNS, write_run


def fingerprint(name, folder):
    settings = DataSettings(**write_run(name, folder))
    tokenizer = Codec.from_folder(folder)
    if name == "seq2seq":
        return prepare_pairs(settings, tokenizer, ["train"], seed=42, positions=64)["train"].fingerprint
    return prepare(settings, tokenizer, ["train"], seed=42, generation=False)["train"].fingerprint


if __name__ == "__main__":
    recorded = {"date": datetime.date.today().isoformat()}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            recorded[name] = fingerprint(name, Path(folder))
    RECORDED.write_text(json.dumps(recorded, indent=2) + "\n")
