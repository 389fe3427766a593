import pytest

from paddle_trainers.data.io.splits import find_splits
from paddle_trainers.errors import UserError


def found(folder, names, pattern=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    splits = find_splits(str(folder / pattern))
    return {split: [file.relative_to(folder).as_posix() for file in files] for split, files in splits.items()}


@pytest.mark.parametrize(
    "layout",
    [
        {"train": ["train.json"], "dev": ["dev.csv"], "test": ["test.jsonl.gz"]},
        {"train": ["train/a.json", "train/b.json"], "dev": ["validation/a.json"]},
        {"train": ["data/train-0-of-2.parquet", "data/train-1-of-2.parquet"], "dev": ["data/validation-0.parquet"]},
        {"train": ["E2E_Train.xlsx"], "test": ["e2e_test.tsv"]},
        {"data": ["calls_validation.jsonl"]},
        {"data": ["constraints.txt", "latest.txt"]},
    ],
)
def test_folder_layouts(tmp_path, layout):
    clutter = ["README.md", "LICENSE.txt", ".DS_Store", "~$train.xlsx", "dataset_info.json"]
    assert found(tmp_path, clutter + sum(layout.values(), [])) == layout


def test_a_glob_joins_files_but_never_train_with_dev(tmp_path):
    names = ["part-1.csv", "part-0.csv", "train.json", "dev.json"]
    assert found(tmp_path, names, "part-*") == {"data": ["part-0.csv", "part-1.csv"]}
    assert found(tmp_path, names, "*.json") == {"train": ["train.json"], "dev": ["dev.json"]}


@pytest.mark.parametrize(
    ("names", "pattern", "message"),
    [
        (["train.csv", "train.jsonl"], "", "same rows in several forms"),
        (["train.csv"], "trian.csv", "Did you mean 'train.csv'"),
        (["README.md"], "", "holds no data files"),
    ],
)
def test_refusals(tmp_path, names, pattern, message):
    with pytest.raises(UserError, match=message):
        found(tmp_path, names, pattern)
