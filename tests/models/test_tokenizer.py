import copy
import io
import json

import pytest
import sentencepiece

from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.tokenizer import load_tokenizer
from tests.data.support import TEMPLATE, byte_tokenizer


@pytest.fixture
def folder(tmp_path):
    """As models on the hub come: padding and truncation built in, and no pad token."""
    backend = byte_tokenizer().backend
    backend.enable_truncation(4)
    backend.enable_padding(length=4)
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "</s>"}, "pad_token": None}))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


def test_it_works_with_paddlenlps_collator(folder):
    from paddlenlp.data import DataCollatorForSeq2Seq

    tokenizer = load_tokenizer(folder)
    texts = ["a", "it 's long ."]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
    assert [len(row["input_ids"]) for row in rows] == [1, 12]
    batch = DataCollatorForSeq2Seq(tokenizer, return_tensors="np")(rows)
    assert batch["input_ids"][0, -1] == tokenizer.eos_token_id == 257 and batch["labels"][0, -1] == -100
    assert tokenizer.batch_decode(batch["input_ids"].tolist(), skip_special_tokens=True) == texts


def test_a_saved_or_copied_tokenizer_keeps_its_template(folder):
    tokenizer = load_tokenizer(folder)
    tokenizer(["a", "bb"], padding=True, truncation=True, max_length=2)
    tokenizer.save_pretrained(folder / "saved")
    for other in (load_tokenizer(folder / "saved"), copy.deepcopy(tokenizer)):
        assert other.apply_chat_template("hi", tokenize=False) == "<|open|>user:hi<|close|>;<|open|>assistant:"
        assert other("hello")["input_ids"] == TextTokenizer.from_folder(folder).encode("hello")


@pytest.mark.parametrize("own", [{}, {"add_dummy_prefix": False, "user_defined_symbols": ["<turn>"]}])
def test_a_paddlenlp_folder_gives_sentencepieces_ids(tmp_path, own):
    from paddlenlp.transformers import LlamaTokenizer

    model = io.BytesIO()
    lines = ["the cat sat on the mat", "a dog ran to the park at 9"]
    options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, minloglevel=2, **options, **own
    )
    (tmp_path / "spm.model").write_bytes(model.getvalue())
    LlamaTokenizer(str(tmp_path / "spm.model")).save_pretrained(str(tmp_path / "model"))
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokenizer = load_tokenizer(tmp_path / "model")
    for text in ("the dog sat at the park", "café 今天\nok", "the<turn>cat"):
        ids = tokenizer(text)["input_ids"]
        assert ids == reference.encode(text, add_bos=True)
        assert tokenizer.decode(ids, skip_special_tokens=True) == text


def test_a_bert_folder_needs_only_its_vocabulary(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "##s"]))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer("Cats purr")["input_ids"] == [2, 5, 6, 1, 3] and tokenizer.pad_token_id == 0


@pytest.mark.hub
def test_a_hub_name():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M")
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == 0 and len(tokenizer) == 49152
    assert tokenizer.decode(tokenizer("Hello , 今天")["input_ids"]) == "Hello , 今天"


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    with pytest.raises(UserError, match="has no tokenizer"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="not a readable tokenizer"):
        load_tokenizer(tmp_path)
