import numpy as np
import pytest

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.batching.seq2seq import Seq2SeqTokens
from paddle_trainers.data.text.seq2seq import prepare_seq2seq
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from tests import tiny, tiny_seq2seq


@pytest.fixture
def read(tmp_path):
    """The rows' sources and targets as text, special tokens included."""

    def read(rows, kind="t5", split="train", positions=None, **settings):
        tiny_seq2seq.write_tokenizer(tmp_path, kind)
        tokenizer, folder = TextTokenizer.from_folder(tmp_path), tiny.write_data(tmp_path / "data", rows, rows, rows)
        (dataset,) = prepare_seq2seq(
            DataSettings(str(folder), **settings), tokenizer, [split], seed=0, positions=positions
        ).values()
        return [
            tuple(tokenizer.decode(row[key], special_tokens=True) for key in ("input_ids", "labels")) for row in dataset
        ]

    return read


def test_each_side_gets_the_tokenizers_special_tokens(read):
    rows = [{"src": "ab", "tgt": "cd"}]
    assert read(rows, prompt_template="do: {src}") == [("do: ab</s>", "cd</s>")]
    assert read(rows, "bart") == [("<s>ab</s>", "<s>cd</s>")]


def test_a_long_source_keeps_the_whole_template_and_a_long_target_loses_its_end(read, capsys):
    rows = [{"src": "abcdefghijkl", "tgt": "mnopqrstuvwxyz"}]
    assert read(rows, "bart", prompt_template="Q {src} A", src_length=10, max_length=15) == [
        ("<s>Q abcd A</s>", "<s>mnop")
    ]
    assert "1 row truncated" in capsys.readouterr().err
    assert read(rows, positions=6) == [("abcde</s>", "mnopqr")]


def test_a_test_row_needs_no_target(read):
    assert read([{"src": "ab"}], split="test") == [("ab</s>", "")]


def test_a_conversations_earlier_turns_are_the_source(read):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    rows = [{"messages": turns}, {"messages": turns[:2]}]
    assert read(rows) == [("user: a\nassistant: b\nuser: c</s>", "d</s>"), ("a</s>", "b</s>")]


def test_plain_text_is_refused_with_its_line(read):
    with pytest.raises(UserError, match=r"(?s)train\.json.*1.*needs a source and a target"):
        read([{"text": "one long story"}])


@pytest.mark.parametrize(
    ("pad_ends", "ignore", "labels", "inputs"),
    [
        (False, True, [5, 1, -100, -100], [9, 5, 1, 0]),
        (False, False, [5, 1, 0, 0], [9, 5, 1, 0]),
        (True, True, [5, 1, 0, -100], [9, 5, 1, 0]),
    ],
)
def test_padding_among_labels(pad_ends, ignore, labels, inputs):
    batch = Seq2SeqTokens(9, 0, pad_ends).complete({"input_ids": [[7, 0, 0]], "labels": [[5, 1, 0, 0]]}, ignore)
    assert (batch["labels"].tolist(), batch["decoder_input_ids"].tolist()) == ([labels], [inputs])
    assert batch["attention_mask"].tolist() == [[1, pad_ends, 0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": None}, "needs input_ids"),
        ({"labels": [5, 1]}, r"labels is \[2\]"),
        ({"attention_mask": [[0, 0]]}, "no source token"),
        ({"attention_mask": np.ones((1, 1, 1, 2))}, "attention_mask is"),
        ({"decoder_input_ids": [[9]]}, "decoder_input_ids is"),
        ({"decoder_attention_mask": [[0, 1]]}, "hides a position"),
    ],
)
def test_a_batch_that_cannot_be_read_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        Seq2SeqTokens(9, 0, False).complete({"input_ids": [[7, 1]], "labels": [[5, 1]], **changes}, True)
