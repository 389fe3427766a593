"""Hugging Face data sets, from folders and from a server on the loopback interface. No other host can be reached."""

import json
import re
import socket

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants, file_download
from huggingface_hub.utils import reset_sessions

from paddle_trainers.cli.main import main
from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.choosing import choose_files
from paddle_trainers.data.io.splits import find_splits
from paddle_trainers.errors import UserError
from tests.data.io.fake_dataset_hub import FakeDatasetHub
from tests.data.support import turns, write_rows

CHAT = [{"messages": turns("a", "b")}, {"messages": turns("c", "d", system="S")}]
CARD = """---
configs:
- config_name: chat
  data_files:
  - {split: train_sft, path: one.jsonl}
  - {split: train_gen, path: two.jsonl}
- config_name: other
  data_files:
  - {split: train, path: two.jsonl}
  - {split: validation, path: one.jsonl}
---
"""


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = FakeDatasetHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    reset_sessions()  # each remembers whether it is offline
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    file_url = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
    monkeypatch.setattr(
        datasets.config, "HUB_DATASETS_URL", server.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "*")
    HfFileSystem.clear_instance_cache()
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    resolve = socket.getaddrinfo
    refused = []

    def only_the_mock(host, port, *rest, **options):
        if (host, port) != server.server_address:
            refused.append(host)
            raise OSError(f"{host} is not the mock")
        return resolve(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    yield server
    server.close()
    reset_sessions()
    assert refused == []


@pytest.fixture
def with_card(tmp_path):
    write_rows(tmp_path / "card/one.jsonl", CHAT[:1])
    write_rows(tmp_path / "card/two.jsonl", CHAT[1:])
    (tmp_path / "card/README.md").write_text(CARD)
    return tmp_path / "card"


def rows_by_split(location, **roles):
    found = find_splits(str(location), roles)
    return {split: list(map(json.loads, file.read_text("utf-8").splitlines())) for split, (file,) in found.items()}


def test_a_name_is_fetched_once_and_a_revision_asks_again(hub, tmp_path, capsys):
    write_rows(tmp_path / "repo/data/train.jsonl", CHAT)
    write_rows(tmp_path / "repo/data/validation.jsonl", CHAT[:1])
    first = hub.push("org/chat", tmp_path / "repo")
    assert main(["inspect", "org/chat", "--json"]) == 0
    out, err = capsys.readouterr()
    assert (list(map(json.loads, out.splitlines())), err) == (CHAT + CHAT[:1], "")

    write_rows(tmp_path / "repo/data/train.jsonl", CHAT[1:])
    hub.push("org/chat", tmp_path / "repo")
    hub.requests.clear()
    assert rows_by_split("org/chat") == {"train": CHAT, "dev": CHAT[:1]}
    assert hub.requests == []

    (copy,) = find_splits("org/chat")["train"]
    copy.write_text(copy.read_text().replace('"b"', '"x"'))
    assert rows_by_split("org/chat")["train"] == CHAT
    assert rows_by_split("org/chat@main")["train"] == rows_by_split("org/chat")["train"] == CHAT[1:]
    assert rows_by_split(f"org/chat@{first}")["train"] == CHAT


@pytest.mark.parametrize("on_hub", [True, False])
def test_a_card_names_subsets_and_splits(hub, with_card, on_hub):
    hub.push("org/card", with_card)
    name = "org/card" if on_hub else with_card
    assert rows_by_split(f"{name}:other") == {"train": CHAT[1:], "dev": CHAT[:1]}
    assert rows_by_split(f"{name}:chat", train="train_sft", dev="train_gen") == {"train": CHAT[:1], "dev": CHAT[1:]}
    with pytest.raises(UserError, match="'train_sft', 'train_gen'. Choose with"):
        find_splits(f"{name}:chat")
    with pytest.raises(UserError, match=r"\['chat', 'other'\].*:SUBSET"):
        find_splits(str(name))


def test_a_saved_data_set_has_its_classes_by_name(tmp_path):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["bad", "good"])}
    features |= {"score": datasets.Value("float32")}
    rows = datasets.Dataset.from_dict(
        {"text": ["é", "b"], "label": [1, -1], "score": [0.1, 2]}, datasets.Features(features)
    )
    wanted = [{"text": "é", "label": "good", "score": 0.1}, {"text": "b", "label": None, "score": 2}]
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(tmp_path / "saved")
    assert rows_by_split(tmp_path / "saved") == {"train": wanted, "test": wanted}
    assert rows_by_split(tmp_path / "saved/test") == {"data": wanted}


def test_a_data_sets_code_is_never_run(hub, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/script.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    hub.push("org/script", tmp_path / "repo")
    with pytest.raises(UserError, match="own code is never run"):
        find_splits("org/script")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("data/e2f", "Did you mean 'e2e'.*write data/e2f@main"),
        ("dta/e2e", "Did you mean 'data/e2e'"),
        ("dat", "Did you mean 'data'"),
        ("json", "No data file or folder matches"),
        ("other/train.jsonl", "No data file or folder matches"),
        ("./other/name", "No data file or folder matches"),
    ],
)
def test_a_mistyped_path_asks_no_hub(hub, tmp_path, location, message):
    (tmp_path / "here/data/e2e").mkdir(parents=True)
    with pytest.raises(UserError, match=message):
        find_splits(location)
    assert hub.requests == []


@pytest.mark.parametrize("name", ["org/absent", "org/card@v9"])
def test_an_unknown_name_is_neither_a_path_nor_on_the_hub(hub, with_card, name):
    hub.push("org/card", with_card)
    with pytest.raises(UserError, match="is not a file or folder here, and could not be fetched.*HF_TOKEN"):
        find_splits(name)


def test_messages_name_the_data_set_its_split_and_the_row(tmp_path, capsys):
    rows = datasets.Dataset.from_list([{"src": "a", "tgt": "b"}, {"src": "c", "tgt": None}])
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "set")
    assert main(["inspect", str(tmp_path / "set")]) == 2
    refusal = capsys.readouterr().err
    assert f"{tmp_path / 'set'}, split train, row 2: " in refusal and "Correct the data set" in refusal
    assert main(["inspect", str(tmp_path / "set"), "--skip_bad_rows"]) == 0
    assert f"train: 1 row from {tmp_path / 'set'}, split train (" in capsys.readouterr().out


def test_a_set_without_dev_is_told_how_to_use_its_test_split(tmp_path):
    rows = datasets.Dataset.from_list(CHAT[:1])
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(tmp_path / "set")
    with pytest.raises(UserError, match='"splits": {"dev": "test"}') as refusal:
        choose_files(DataSettings(str(tmp_path / "set")), ["train", "dev"])
    entry = re.search("{.*}", str(refusal.value))[0]
    assert choose_files(DataSettings(entry), ["dev"])[0].origin.endswith("split test")


def test_a_local_set_is_converted_again_only_when_it_has_changed(with_card):
    def copied_at():
        return find_splits(f"{with_card}:other")["train"][0].stat().st_mtime_ns

    assert copied_at() == copied_at()
    write_rows(with_card / "two.jsonl", CHAT[:1])
    assert rows_by_split(f"{with_card}:other")["train"] == CHAT[:1]
