"""The data of a run of release 0.1.0 is recognised, whatever today's rules make of it."""

import json

import pytest

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.data.text.released import ReleasedRows
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from tests.data.release_cases import RECORDED, RUNS, write_run

FINGERPRINTS = json.loads(RECORDED.read_text())


@pytest.mark.parametrize("name", RUNS)
def test_the_same_data_is_recognised_and_changed_data_is_not(name, tmp_path):
    settings = DataSettings(**write_run(name, tmp_path))
    tokenizer = TextTokenizer.from_folder(tmp_path)
    if name != "seq2seq":
        prepare(settings, tokenizer, ["train"], seed=42, generation=False)  # which settles the template
    saved = tokenizer
    if name == "legacy":  # as the release converted it
        config = tmp_path / "tokenizer_config.json"
        config.write_text(config.read_text().replace('"legacy": false,', ""))
        saved = TextTokenizer.from_folder(tmp_path)
    rows = ReleasedRows(settings, tokenizer, 42, is_seq2seq=name == "seq2seq", positions=64)
    days = ["2020-01-01", FINGERPRINTS["date"]]
    assert rows.has_tokenizer(saved)
    assert FINGERPRINTS[name] in [replay.fingerprint for replay in rows.replays(saved, days)]

    data = tmp_path / "rows.jsonl"
    data.write_text(data.read_text() * 2)
    assert FINGERPRINTS[name] not in [replay.fingerprint for replay in rows.replays(saved, days)]
