import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.io.cache import cached_rows
from paddle_trainers.data.labelled.store import read_splits
from paddle_trainers.data.labelled.tokenizing import TaskLayout
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from tests.data.support import byte_tokenizer, prepared, write_rows

ROWS = [{"src": "abc", "tgt": "def"}, {"src": "g", "tgt": "h"}]
RANK = """
import sys
from paddle_trainers.data.text import prepare
from paddle_trainers.data.text import prompts
from paddle_trainers.data.io.cache import cached_rows

def build(writer):
    print("built")
    for number in range(200_000):
        writer.add(values=[number] * (number % 3))
    return {}

print("ready", flush=True)
sys.stdin.read()
print(cached_rows("key", {"values": "q"}, build).column("values").sum(), "paddle" in sys.modules)
"""


def test_the_key_is_content_tokenizer_and_settings(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.json", ROWS)
    first = prepared(path)["train"]
    others = [
        prepared(path, max_length=5),
        prepared(path, max_train_samples=1),
        prepared(path, byte_tokenizer(bos=True)),
        prepared(path, chat_template="default"),
        prepared(write_rows(path, ROWS[::-1])),
    ]
    assert len({first.fingerprint, *(other["train"].fingerprint for other in others)}) == 6
    (tmp_path / "b.csv").write_text("src,tgt\nabc,def\ng,h\n")
    assert prepared(tmp_path / "b.csv")["train"].fingerprint == first.fingerprint

    monkeypatch.setattr(TextTokenizer, "encode_many", lambda *_: pytest.fail("tokenised again"))
    assert prepared(write_rows(tmp_path / "moved.json", ROWS), lazy=True)["train"].fingerprint == first.fingerprint


def test_a_worker_gets_the_rows_without_a_copy_of_them(tmp_path):
    train = prepared(write_rows(tmp_path / "a.json", [{"src": "a" * 900, "tgt": "b"}] * 20))["train"]
    sent = pickle.dumps(train)
    assert len(sent) < 2000 and pickle.loads(sent)[19]["labels"].tolist() == train[19]["labels"].tolist()


def test_a_damaged_or_interrupted_entry_is_rebuilt():
    def build(writer):
        writer.add(values=[1.5, 2.5])
        return {"fact": 1}

    def interrupted(writer):
        build(writer)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_rows("key", {"values": "f"}, interrupted)
    folder = cached_rows("key", {"values": "f"}, build).folder
    (folder / "values").write_bytes(b"1234")
    store = cached_rows("key", {"values": "f"}, build)
    assert (store.row("values", 0).tolist(), store.facts) == ([1.5, 2.5], {"fact": 1})


@pytest.mark.parametrize("labelled", [False, True])
def test_no_changed_byte_of_an_entry_is_ever_served(tmp_path, capsys, labelled):
    rows = [{"text": "abc", "label": "x"}, {"text": "d", "label": "y"}] if labelled else ROWS
    settings = DataSettings(str(write_rows(tmp_path / "a.json", rows)))

    def entry():
        if labelled:
            return read_splits(settings, TaskLayout("classification", 9), byte_tokenizer(), ["dev"], 0)["dev"].store
        return prepare(settings, byte_tokenizer(), ["dev"], seed=0, generation=False)["dev"].store

    folder = entry().folder
    whole = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    entry()
    assert capsys.readouterr().err == ""
    manifest = folder / "manifest.json"
    damages = [(manifest, whole[manifest].replace(b'"rows": 2', b'"rows": 1'))]
    damages += [(manifest, whole[manifest].replace(b'"count": 0', b'"count": 7')), (manifest, b"[]")]
    rng = random.Random(0)
    for path, content in whole.items():
        if any(content):
            at = rng.choice([at for at, byte in enumerate(content) if not chr(byte).isspace()])
            damages.append((path, content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]))
            damages.append((path, bytes(len(content))))
    for path, content in damages:
        assert content != whole[path]
        path.write_bytes(content)
        entry()
        assert {path: path.read_bytes() for path in folder.iterdir()} == whole
    assert "damaged, so they are built again" in capsys.readouterr().err


def test_an_unusable_cache_folder_names_the_variable(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.json", ROWS)
    monkeypatch.setenv("PADDLE_TRAINERS_CACHE", str(path))
    with pytest.raises(UserError, match="PADDLE_TRAINERS_CACHE"):
        prepared(path)


def test_ranks_that_start_together_build_once_and_without_paddle():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[3]}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK], **pipes) for _ in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
    for rank in ranks:
        rank.stdin.close()
    outputs = []
    for rank in ranks:
        with rank:
            outputs.append(rank.stdout.read())
    total = f"{sum(number * (number % 3) for number in range(200_000))} False\n"
    assert sorted(outputs) == [total, total, "built\n" + total]
