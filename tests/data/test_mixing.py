"""Several sources in one run, before any model."""

import pickle
import random
from collections import Counter

import pytest

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.labelled.store import read_splits
from paddle_trainers.data.labelled.tokenizing import TaskLayout
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.errors import UserError
from tests.data.support import byte_tokenizer, marked, turns, write_rows

TOKENIZER = byte_tokenizer()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write(name, letter, count):
        write_rows(tmp_path / name, [{"src": f"{letter}{number}", "tgt": "!"} for number in range(count)])

    return write


def mixed(sources, splits=("train",), seed=0, **keys):
    return prepare(DataSettings(sources, **keys), byte_tokenizer(), splits, seed=seed, generation=False)


def prompts(dataset):
    return [marked(dataset, index, TOKENIZER).partition("[")[0] for index in range(len(dataset))]


def test_weights_are_shares_and_an_epoch_has_every_row(write):
    rng = random.Random(0)
    for letter in "abc":
        write(f"{letter}.json", letter, "abc".index(letter) * 7 + 2)
    for seed in range(15):
        weights = {letter: rng.choice([0.3, 1, 2, 5]) for letter in rng.sample("abc", rng.randint(2, 3))}
        rows = prompts(mixed({f"{letter}.json": weight for letter, weight in weights.items()}, seed=seed)["train"])
        fewest = []
        for letter, weight in weights.items():
            counts = Counter(row for row in rows if row[0] == letter)
            assert len(counts) == "abc".index(letter) * 7 + 2
            assert max(counts.values()) - min(counts.values()) <= 1
            assert counts.total() == pytest.approx(len(rows) * weight / sum(weights.values()), abs=1.5)
            fewest.append(max(counts.values()))
        assert min(fewest) == 1


def test_the_seed_decides_the_order_and_a_weight_the_fingerprint(write, capsys):
    write("a.json", "a", 6)
    write("b.json", "b", 3)
    first, again, reseeded = (mixed(["a.json", "b.json"], seed=seed)["train"] for seed in (0, 0, 1))
    assert sorted(prompts(first)) == ["a0", "a1", "a2", "a3", "a4", "a5", "b0", "b1", "b2"]
    assert prompts(first) == prompts(again) == prompts(pickle.loads(pickle.dumps(first))) != prompts(reseeded)
    assert first.fingerprint == again.fingerprint != mixed(["a.json", "b.json=1"])["train"].fingerprint
    out, err = capsys.readouterr()
    assert "train (b): 3 rows from b.json" in out
    assert "train: 12 rows an epoch: a 50.0% (its rows x 1), b 50.0% (its rows x 2)" in out
    assert err == ""


def test_packs_hold_rows_of_both_sources(write):
    write("a.json", "a", 9)
    write("b.json", "b", 9)
    packs = mixed(["a.json", "b.json"], zero_padding=True, max_length=28)["train"]
    assert [set(TOKENIZER.decode(pack["input_ids"])) >= {"a", "b"} for pack in packs] == [True, True]


def test_each_source_has_its_own_columns_and_all_share_a_template(tmp_path):
    (tmp_path / "a.csv").write_bytes("ask,say\né,1\n".encode("cp850"))
    write_rows(tmp_path / "b.json", [{"messages": turns("x", "y", "z", "2")}])
    own = {"path": "a.csv", "columns": {"src": "ask", "tgt": "say"}, "data_encoding": "cp850"}
    first, second = sorted(TOKENIZER.decode(row["input_ids"]) for row in mixed([own, "b.json"])["train"])
    assert first.startswith("### User:\nx\n\n### Assistant:\ny")
    assert second.startswith("### User:\né\n\n### Assistant:\n1")


def test_held_out_rows_are_never_trained_however_often_the_rest_repeat(write):
    write("a/train.json", "a", 20)
    write("a/dev.json", "d", 2)
    write("b.json", "b", 4)
    write("c.json", "c", 3)
    data = mixed(["a=1", "b.json=1", "c.json=0"], ["train", "dev"], dev_fraction=0.25, max_eval_samples=2)
    *own, held_out, first, second = prompts(data["dev"])
    assert (own, first, second) == (["d0", "d1"], "c0", "c1")
    assert set(prompts(data["train"])) == {f"a{n}" for n in range(20)} | {"b0", "b1", "b2", "b3"} - {held_out}


def test_files_that_a_shell_has_listed_keep_their_splits(write):
    write("train.json", "a", 2)
    write("dev.json", "d", 1)
    data = mixed(["dev.json", "train.json"], ["train", "dev"])
    assert (sorted(prompts(data["train"])), prompts(data["dev"])) == (["a0", "a1"], ["d0"])


def test_a_split_can_serve_as_another(write):
    write("a/train.json", "a", 1)
    write("a/test.json", "t", 1)
    assert prompts(mixed({"path": "a", "splits": {"dev": "test"}}, ["dev"])["dev"]) == ["t0"]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["a.json", "b=1"], "b has a weight, but no train split"),
        (["a.json", "b/dev.json=1e9"], "an epoch has 2e.09 rows"),
        (["a.json", "b/dve.json"], "Did you mean 'dev.json'"),
        ([{"path": "b", "splits": {"train": "all"}}], "b has no split 'all'"),
    ],
)
def test_refusals(write, sources, message):
    write("a.json", "a", 2)
    write("b/dev.json", "b", 2)
    with pytest.raises(UserError, match=message):
        mixed(sources)


def test_labelled_sources_need_the_same_fields(tmp_path):
    write_rows(tmp_path / "a.json", [{"text": "a", "label": "x"}])
    write_rows(tmp_path / "b.json", [{"text_a": "a", "text_b": "b", "label": "y"}])
    with pytest.raises(UserError, match="a.json has single texts and b.json has pairs"):
        read_splits(DataSettings(["a.json", "b.json"]), TaskLayout("classification", 9), TOKENIZER, ["train"], 0)
