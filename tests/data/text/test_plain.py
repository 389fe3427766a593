"""Rows without a chat template get one BOS, one EOS, and nothing between prompt and target."""

import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from tests.data.support import byte_tokenizer, marked, prepared, write_rows

PIECES = Path(__file__).parents[1] / "cases/pieces"


def space_adding_tokenizer(kind):
    tokenizer = TextTokenizer.from_folder(PIECES)
    if kind != "normalizer":
        tokenizer.backend.normalizer = None
        tokenizer.backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind, split=kind == "always")
    return tokenizer


@pytest.mark.parametrize("kind", ["normalizer", "first", "always"])
def test_a_text_that_is_split_anywhere_is_still_that_text(kind, tmp_path):
    tokenizer = space_adding_tokenizer(kind)
    rng = random.Random(0)
    rows = []
    for _ in range(100):
        text = " ".join(rng.choices(["The", "kettle", "is", "hot.", "Yes,", "the", "key?"], k=4))
        cut = rng.randrange(1, len(text))
        rows.append({"src": text[:cut], "tgt": text[cut:]})
    dev = prepared(write_rows(tmp_path / "a.json", rows), tokenizer, ["dev"])["dev"]
    for index, row in enumerate(rows):
        ids = dev[index]["input_ids"].tolist()
        prompt = tokenizer.encode(row["src"])
        joined = tokenizer.encode(row["src"] + row["tgt"])
        assert tokenizer.decode(ids) == row["src"] + row["tgt"]
        assert dev.example(index).prompt_ids == ids[: len(prompt)] == prompt
        assert ids == joined or joined[: len(prompt)] != prompt


@pytest.mark.parametrize("tokenizer_adds", ["$A", "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"src": "<s>a", "tgt": "b</s>"}, "<s>a[b</s>]"),
        ({"src": "<s>a</s>b", "tgt": "c</s>\n"}, "<s>a</s>b[c</s>]"),
        ({"text": "<s>ab</s>\n"}, "<s>[ab</s>]"),
        ({"text": "<s>a</s><s>b"}, "<s>[a</s><s>b</s>]"),
    ],
)
def test_one_bos_and_one_eos(tokenizer_adds, row, expected, tmp_path):
    tokenizer = byte_tokenizer()
    special = [("<s>", 256), ("</s>", 257)]
    tokenizer.backend.post_processor = processors.TemplateProcessing(single=tokenizer_adds, special_tokens=special)
    dev = prepared(write_rows(tmp_path / "a.json", [row]), tokenizer, ["dev"])["dev"]
    assert marked(dev, 0, tokenizer) == expected
    assert "</s>" not in dev.example(0).tgt


@pytest.mark.parametrize(
    ("row", "prompt_template", "expected"),
    [
        ({"src": "<s>Is it", "tgt": "b"}, "Q: {src} A:", "<s>Q: Is it A:[b</s>]"),
        ({"src": "<s>Is it", "tgt": "b"}, "<s>Q: {src} A:", "<s>Q: Is it A:[b</s>]"),
        ({"src": "\n<s>Is it", "tgt": "b"}, "{src}", "<s>Is it[b</s>]"),
        ({"text": " <s>ab"}, "{src}", "<s>[ab</s>]"),
        ({"text": " ab"}, "{src}", "<s>[ ab</s>]"),
    ],
)
def test_no_second_bos_after_a_space_or_inside_prompt_template(row, prompt_template, expected, tmp_path):
    tokenizer = byte_tokenizer(bos=True)
    dev = prepared(write_rows(tmp_path / "a.json", [row]), tokenizer, ["dev"], prompt_template=prompt_template)["dev"]
    assert marked(dev, 0, tokenizer) == expected


@pytest.mark.parametrize("model", [models.WordLevel, models.WordPiece])
@pytest.mark.parametrize(("prompt", "prompt_ids"), [("one two", [2, 3]), ("one other", [2, 0])])
def test_a_tokenizer_of_whole_words_keeps_the_targets_first(model, prompt, prompt_ids, tmp_path):
    backend = Tokenizer(model({"<unk>": 0, "</s>": 1, "one": 2, "two": 3, "three": 4}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<unk>", "</s>"])
    tokenizer = TextTokenizer(backend, {"eos_token": "</s>"}, None)
    dev = prepared(write_rows(tmp_path / "a.json", [{"src": prompt, "tgt": "three one"}]), tokenizer, ["dev"])["dev"]
    assert dev[0]["input_ids"].tolist() == [*prompt_ids, 4, 2]
