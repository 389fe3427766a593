import pytest

from paddle_trainers.api.settings.given import typed_values
from paddle_trainers.cli import options
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.sources import SourceSettings
from paddle_trainers.data.choosing import choose_files
from paddle_trainers.data.io.splits import local_files
from paddle_trainers.errors import UserError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def given(*words):
    values = typed_values(SourceSettings, options.read_settings(["--dataset_name_or_path", *words]))
    return [(source.path, source.weight) for source in SourceSettings(**values).sources()]


@pytest.mark.parametrize(
    "words",
    [
        ["a.csv=3", "org/b=0.5"],
        ["a.csv=3,org/b=0.5"],
        ['{"a.csv": 3, "org/b": "0.5"}'],
        ['[{"path": "a.csv", "weight": 3}, "org/b=.5"]'],
    ],
)
def test_every_form_gives_the_same_sources(words):
    assert given(*words) == [("a.csv", 3), ("org/b", 0.5)]


def test_a_path_is_never_taken_for_a_list_or_a_weight(tmp_path):
    (tmp_path / "year=2024").mkdir()
    for path in ("year=2024", "year=2025", "[ab]*.json", "a,b.csv", "rows 1, 2"):
        assert given(path) == [(path, None)]
    assert given("year=2024", "b=2") == [("year=2024", None), ("b", 2)]


def test_sources_are_named_by_their_paths():
    paths = ["data/e2e/", "x/chat.jsonl.gz", "math/train.json", "org/glue:mrpc@v1.0", "a/part-*.csv", "b/part-*.csv"]
    sources = SourceSettings([*paths, {"path": "data/e2e", "name": "mine"}]).sources()
    assert [source.name for source in sources] == ["e2e", "chat", "math", "glue_mrpc", "a_part", "b_part", "mine"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (["a", {"path": "b", "wieght": 1}], "source 2 of.*Did you mean 'weight'"),
        ({"a": -1, "b": 1}, "weight must be a number of at least 0"),
        ({"a": "much", "b": 1}, "weight must be a number"),
        ({"a": float("nan"), "b": 1}, "weight must be a number"),
        (["a=0", "b=0"], "Every source.*weight 0"),
        ([{"weight": 1}], "no path in source 1"),
        (["a", ["b"]], "path must be"),
        (["a", "a"], "2 sources.*called 'a'"),
        ([{"path": "a", "name": "a b"}], "name must be"),
        ([{"path": "a", "splits": {"validation": "x"}}], "splits must be"),
        ([{"path": "a", "data_encoding": "utf-9"}], "not an encoding"),
        ('["a", b]', "not valid JSON"),
    ],
)
def test_a_bad_list_gets_one_message(value, message):
    with pytest.raises(UserError, match=message):
        SourceSettings(value).check()


def test_the_local_files_of_all_sources_are_listed(tmp_path):
    (tmp_path / "clone").mkdir()
    for name in ("a.csv", "p1.json", "p2.json", "clone/rows.jsonl"):
        (tmp_path / name).touch()
    found = local_files(["a.csv=2", "p*.json", "clone:subset"])
    assert [str(path) for path in found] == ["a.csv", "p1.json", "p2.json", "clone/rows.jsonl"]


def test_each_split_may_have_a_source_of_its_own(tmp_path):
    (tmp_path / "both").mkdir()
    for name in ("a.csv", "test.csv", "both/train.json", "both/dev.json"):
        (tmp_path / name).touch()

    def files(value):
        chosen = choose_files(DataSettings(value), ["train", "dev"])
        return [(each.label, *map(str, each.paths)) for each in chosen]

    assert files({"train": "test.csv", "dev": "both"}) == [("train", "test.csv"), ("dev", "both/dev.json")]
    assert files({"train": ["a.csv=2", "both"], "dev": "a.csv"}) == [
        ("train (a)", "a.csv"),
        ("train (both)", "both/train.json"),
        ("dev", "a.csv"),
    ]
    assert given('{"train": 3, "dev": "1"}') == [("train", 3), ("dev", 1)]
