import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from paddle_trainers import UserError
from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.batching.sequences import Sequences, TaskCollator
from paddle_trainers.data.labelled.dataset import Groups, Questions
from paddle_trainers.data.labelled.labels import LabelReader
from paddle_trainers.data.labelled.problems import infer_problem
from paddle_trainers.data.labelled.store import read_splits
from paddle_trainers.data.labelled.tokenizing import TaskLayout
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from tests import tiny_tasks


@pytest.fixture
def read(tmp_path):
    tiny_tasks.write_tokenizer(tmp_path)

    def split(content, task, name="train.jsonl", max_length=64, columns=None, **layout):
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (path := tmp_path / name).write_text(text)
        settings, layout = DataSettings(str(path), columns=columns), TaskLayout(task, max_length, **layout)
        return read_splits(settings, layout, TextTokenizer.from_folder(tmp_path), ["train"], 0)["train"]

    return split


@pytest.mark.parametrize(
    ("csv", "kind", "names"),
    [
        ("text,label\na,10\nb,9\nc,9.0\n", "single_label", ("9", "10")),
        ("text,label\na,caf\u00e9\nb,cafe\u0301\nc,pub\n", "single_label", ("caf\u00e9", "pub")),
        ("text,label\na,['x' 'y']\nb,['x']\n", "multi_label", ("x", "y")),
        ("text;score\na;4,5\nb;2\n", "regression", ()),
        ("text,label\na,0.5\nb,2\n", "regression", ()),
        ("text,score\na,1\nb,2\n", "regression", ()),
        ("sentence,labels\na,y|x\nb,x\n", "multi_label", ("x", "y")),
        ('text,label\na,"[0, 1, 0]"\nb,"[1, 1, 0]"\n', "multi_label", ("0", "1", "2")),
    ],
)
def test_the_labels_tell_the_problem(csv, kind, names, read):
    labels = list(read(csv, "classification", "train.csv", label_separator="|" if "|" in csv else None).labels())
    assert (infer_problem(labels), LabelReader("train", kind, labels).names()) == (kind, names)


def test_pairs_are_cut_as_the_tokenizer_would_cut_them(read, tmp_path):
    random, reference = np.random.RandomState(0), Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    texts = [[" ".join(random.choice(tiny_tasks.THINGS, random.randint(1, 15))) for _ in "ab"] for _ in range(60)]
    split = read(
        [{"q": a, "text_b": b, "label": 1} for a, b in texts], "classification", max_length=15, columns={"text_a": "q"}
    )
    reference.enable_truncation(15)
    for row, pair in enumerate(texts):
        wanted = reference.encode(*pair)
        assert split.store.row("tokens", row).tolist() == wanted.ids
        assert split.store.row("types", row).tolist() == wanted.type_ids


def test_windows_of_a_squad_file_cover_the_context_and_point_at_the_answer(read):
    random, paragraphs = np.random.RandomState(0), []
    for _ in range(30):
        before, after = ("".join(f"{x} " for x in random.choice(tiny_tasks.THINGS, random.randint(25))) for _ in "ab")
        asked = [{"question": "what colour?", "answers": [{"text": "red blue", "answer_start": len(before)}]}]
        asked += [{"question": "old?", "answers": [], "is_impossible": True}]
        paragraphs.append({"context": f"{before}red blue {after}", "qas": asked})
    squad = json.dumps({"version": "2.0", "data": [{"title": "t", "paragraphs": paragraphs}]})
    split = read(squad, "span_qa", "train.json", max_length=16, doc_stride=4)
    questions, windows = Questions(split, False, False), Questions(split, False, True)
    assert len(questions) == 60 and len(windows) == sum(len(item["labels"]) for item in questions)
    answer = [tiny_tasks.VOCABULARY.index(word) for word in ("red", "blue")]
    for number, item in enumerate(questions):
        spans = [ids[a : b + 1].tolist() for ids, (a, b) in zip(item["input_ids"], item["labels"], strict=True) if a]
        shown = sum(set(answer) <= set(ids) for ids in item["input_ids"])
        assert max(map(len, item["input_ids"])) <= 16 and shown and spans == [answer] * shown * (number % 2 == 0)
    assert [x["labels"].tolist() for x in windows] == [pair for x in questions for pair in x["labels"].tolist()]


def test_each_epoch_draws_other_negatives_and_never_a_positive(read):
    split = read([{"anchor": "red", "pos": ["green", "blue"], "neg": tiny_tasks.THINGS}], "embedding")
    groups, seen = Groups(split, True, 2, 0), set()
    for groups.epoch in range(30):
        query, positive, *negatives = words = [tiny_tasks.VOCABULARY[ids[1]] for ids in groups[0]["input_ids"]]
        assert groups[0]["labels"].tolist() == [-100, 1, 0, 0] and query == "red" and positive in ("green", "blue")
        assert len(set(negatives) & set(tiny_tasks.THINGS)) == 2
        seen |= set(words)
    assert len(seen) == 8


@pytest.mark.parametrize(
    ("task", "row", "words"),
    [
        ("classification", {"text": " ", "label": "a"}, "field 'text' is empty"),
        ("classification", {"text": "a", "label": "#N/A"}, "spreadsheet error #N/A"),
        ("classification", {"text": "a"}, "has a label"),
        ("classification", {"body": "a", "label": "a"}, "say which is which"),
        ("embedding", {"text_a": "a", "text_b": "b", "score": "high"}, "'score' must be a finite number"),
        ("reranker", {"query": "a"}, "no positives, negatives or documents"),
        ("span_qa", {"question": "a", "context": "red", "answers": ["blue"]}, "'blue' is not in the context"),
    ],
)
def test_a_bad_row_is_named(task, row, words, read):
    with pytest.raises(UserError, match=words):
        read([row], task)


def test_groups_keep_rows_whole_and_in_order():
    random = np.random.RandomState(0)
    for _ in range(50):
        sizes = random.randint(1, 4, random.randint(1, 9))
        rows = [{"input_ids": [random.randint(9, size=random.randint(1, 20)) for _ in range(n)]} for n in sizes]
        whole = Sequences.of(TaskCollator(0)(rows), None)
        assert whole.ids.tolist() == [token for row in rows for ids in row["input_ids"] for token in ids]
        joined = Sequences.joined(list(whole.groups(random.randint(1, 90))))
        assert all(np.array_equal(value, vars(joined)[key]) for key, value in vars(whole).items())
