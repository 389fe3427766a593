import random

import numpy as np
import pytest

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.prompts import encode_prompt, read_prompts
from paddle_trainers.errors import UserError
from tests.data.support import TEMPLATE, byte_tokenizer, marked, prepared, turns, write_rows

PAIRS = [{"src": f"q{number}", "tgt": "a" * (1 + number * 7 % 23)} for number in range(40)]


@pytest.mark.parametrize(
    ("src", "tgt", "keys", "expected"),
    [
        ("ab", "cd", {}, "<s>ab[cd</s>]"),
        ("abcdefgh", "xy", {"src_length": 4, "max_length": 10}, "<s>fgh[xy</s>]"),
        ("ab", "uvwxyz", {"src_length": 4, "max_length": 6}, "<s>ab[uvw]"),
        ("ab", "uv", {"src_length": 4, "max_length": 6}, "<s>ab[uv</s>]"),
        ("abcdefghijkl", "x", {"max_length": 8}, "<s>hijkl[x</s>]"),
        ("abcdefghijkl", "stuvwxyz", {"max_length": 8}, "<s>jkl[stuv]"),
        ("{tgt}{0}", "b", {"prompt_template": '{"q": {src}}='}, '<s>{"q": {tgt}{0}}=[b</s>]'),
        ("ab", "cd", {"autoregressive": True}, "<s>[abcd</s>]"),
    ],
)
def test_a_pair_becomes_shifted_labels(tmp_path, capsys, src, tgt, keys, expected):
    tokenizer = byte_tokenizer(bos=True)
    train = prepared(write_rows(tmp_path / "a.json", [{"src": src, "tgt": tgt}]), tokenizer, **keys)["train"]
    assert marked(train, 0, tokenizer) == expected
    assert ("1 row truncated" in capsys.readouterr().err) == (src not in expected or tgt not in expected)
    assert train.stop_ids == (tokenizer.eos_id,) == (tokenizer.pad_id,)
    assert train.max_token_id == (tokenizer.eos_id if "</s>" in expected else tokenizer.leading_ids[0])


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_at_any_length_a_row_fits_is_trained_and_hides_its_reference(tmp_path, template):
    rng, tokenizer = random.Random(0), byte_tokenizer(template)
    rows = []
    for _ in range(40):
        rounds = rng.randint(1, 4) if template else 1
        src = ["P" * rng.randint(1, 60) for _ in range(rounds)]
        rows.append({"src": src, "tgt": [*("E" * 9 for _ in src[1:]), "T" * rng.randint(1, 60)]})
    path = write_rows(tmp_path / "a.json", rows)
    for max_length in (2, 3, 9, 40, 100, 500):
        dev = prepared(path, tokenizer, ["dev"], max_length=max_length)["dev"]
        assert len(dev) == len(rows)
        for index, row in enumerate(rows):
            item, example = dev[index], dev.example(index)
            prompt = len(example.prompt_ids)
            assert len(item["input_ids"]) == len(item["labels"]) < max_length
            assert example.prompt_ids == item["input_ids"][:prompt].tolist()
            assert (
                "T" not in tokenizer.decode(example.prompt_ids)
                and tokenizer.decode([item["labels"][prompt - 1]]) == "T"
            )
            assert set(tokenizer.decode(item["labels"])) <= {"E", "T"}
            assert (example.src, example.tgt) == (row["src"][-1], row["tgt"][-1])


def test_plain_text_trains_every_token_once(tmp_path):
    (tmp_path / "book.txt").write_text("abcdefgh\n\nxy\n")
    tokenizer = byte_tokenizer(TEMPLATE)
    train = prepared(tmp_path / "book.txt", tokenizer, max_length=4)["train"]
    assert [marked(train, n, tokenizer) for n in range(len(train))] == ["a[bcd]", "d[efg]", "g[h</s>]", "x[y</s>]"]
    assert not train.chat
    with pytest.raises(UserError, match="no prompts to generate from"):
        prepared(tmp_path / "book.txt", tokenizer, ["dev"], generation=True)


def test_bad_rows_are_blamed_by_line_or_skipped(tmp_path, capsys):
    rows = [{"src": "a", "tgt": 1}, {"src": ["a", "b"], "tgt": "c"}, {"src": "a", "tgt": None}, *[{"tgt": "b"}] * 5]
    path = write_rows(tmp_path / "a.json", [*rows, {"src": "a", "tgt": " "}])
    with pytest.raises(UserError) as error:
        prepared(path)
    head, second, third, *_, more, advice = str(error.value).splitlines()
    assert "7 bad rows" in head and "and 2 more" in more and "skip_bad_rows" in advice
    assert f"{path}, line 2: field 'src' is a list" in second and "line 3: field 'tgt' is missing or null" in third
    for _ in ("built", "cached"):
        assert len(prepared(path, skip_bad_rows=True)["train"]) == 1
    told = capsys.readouterr().err
    assert "skipped 7 bad rows" in told and "left out 1 row with no target" in told and "line 9" in told


def test_a_clean_run_reports_without_notices_and_counts_leaks(tmp_path, capsys):
    write_rows(tmp_path / "train.json", PAIRS[:30])
    write_rows(tmp_path / "dev.json", PAIRS[30:])
    prepared(tmp_path, splits=["train", "dev"])
    told = capsys.readouterr()
    assert "train: 30 rows" in told.out and "JSON Lines, shape src/tgt" in told.out and not told.err
    write_rows(tmp_path / "dev.json", PAIRS[27:])
    prepared(tmp_path, splits=["train", "dev"])
    assert "3 of 13 rows also occur in train" in capsys.readouterr().err


def test_the_held_out_part_is_seeded_and_disjoint(tmp_path):
    path = write_rows(tmp_path / "a.json", PAIRS)

    def sources(splits, seed, **keys):
        data = prepared(path, splits=splits, seed=seed, dev_fraction=0.25, **keys)
        return [[data[split].example(n).src for n in range(len(data[split]))] for split in splits]

    train, dev = sources(["train", "dev"], 1)
    assert len(dev) == 10 and sorted(train + dev) == sorted(row["src"] for row in PAIRS)
    assert sources(["dev"], 1) == [dev] != sources(["dev"], 2) and sources(["train"], 1) == [train]
    assert sources(["train", "dev"], 1, max_train_samples=3, max_eval_samples=2) == [train[:3], dev[:2]]


@pytest.mark.parametrize(
    ("splits", "keys", "message"),
    [
        (["train", "dev"], {}, "no dev split.*dev_fraction"),
        (["train", "test"], {}, "no test split"),
        (["train"], {"src_length": 64, "max_length": 64}, "must be below max_length"),
        (["train"], {"prompt_template": "{source}"}, "must contain {src}"),
        (["train"], {"dev_fraction": 1}, "dev_fraction"),
        (["train"], {"data_encoding": "rot13"}, "not an encoding"),
        (["train"], {"chat_template": "missing.jinja"}, "not a file"),
        (["train"], {"columns": {"src": "src", "tgt": "blank"}}, "1 have no target"),
    ],
)
def test_refusals(tmp_path, splits, keys, message):
    with pytest.raises(UserError, match=message):
        prepared(write_rows(tmp_path / "a.json", [{**PAIRS[0], "blank": ""}]), splits=splits, **keys)


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_prompts_are_the_same_in_training_prediction_and_generation(tmp_path, template):
    tokenizer, keys = byte_tokenizer(template, bos=True), {"prompt_template": "Q: {src} A:"}
    write_rows(tmp_path / "dev.json", [{"src": "hi", "tgt": "yo", "references": ["yo", "hey"]}])
    write_rows(tmp_path / "test.json", [{"src": "hi"}])
    (tmp_path / "prompts").write_text("hi\n")
    data = prepared(tmp_path, tokenizer, ["dev", "test"], generation=True, **keys)
    ids = encode_prompt("hi", DataSettings(**keys), tokenizer, chat=bool(template))
    assert tokenizer.decode(ids, True) == (
        "<|open|>user:Q: hi A:<|close|>;<|open|>assistant:" if template else "<s>Q: hi A:"
    )
    assert data["dev"].example(0) == Example(ids, "hi", "yo", ["yo", "hey"]) and data["dev"].has_targets
    assert data["test"].example(0) == Example(ids, "hi", "") and not data["test"].has_targets
    assert set(data["test"][0]["labels"]) == {-100}
    for name, split in (("dev.json", "dev"), ("test.json", "test"), ("prompts", "test")):
        assert list(read_prompts(tmp_path / name, DataSettings(**keys), tokenizer, chat=bool(template))) == [
            data[split].example(0)
        ]


def test_an_open_conversation_is_a_prompt(tmp_path):
    path, tokenizer = write_rows(tmp_path / "a.json", [{"messages": turns("a", "b", "c")}]), byte_tokenizer()
    (example,) = read_prompts(path, DataSettings(), tokenizer, chat=True)
    assert tokenizer.decode(example.prompt_ids).endswith("b\n\n### User:\nc\n\n### Assistant:\n")
    with pytest.raises(UserError, match="holds conversations"):
        read_prompts(path, DataSettings(), tokenizer, chat=False)


def test_packing_keeps_every_row_whole_and_apart(tmp_path):
    write_rows(tmp_path / "train.json", PAIRS)
    write_rows(tmp_path / "dev.json", PAIRS)
    plain = prepared(tmp_path, max_length=40)["train"]
    rows = [(item["input_ids"].tolist(), item["labels"].tolist()) for item in plain]
    sizes = {}
    for key in ("zero_padding", "greedy_zero_padding"):
        data = prepared(tmp_path, splits=["train", "dev"], max_length=40, **{key: True})
        unpacked = []
        for item in data["train"]:
            assert len(item["input_ids"]) <= 40
            starts = np.flatnonzero(item["position_ids"] == 0)
            for start, end in zip(starts, [*starts[1:], len(item["labels"])], strict=True):
                assert item["position_ids"][start:end].tolist() == list(range(end - start))
                assert set(item["attn_mask_startend_row_indices"][start:end]) == {end}
                unpacked.append((item["input_ids"][start:end].tolist(), item["labels"][start:end].tolist()))
        assert unpacked == rows if key == "zero_padding" else sorted(unpacked) == sorted(rows)
        assert len(data["dev"]) == len(PAIRS) and data["train"].fingerprint != plain.fingerprint
        sizes[key] = len(data["train"])
    assert sizes["greedy_zero_padding"] < sizes["zero_padding"] < len(PAIRS)
