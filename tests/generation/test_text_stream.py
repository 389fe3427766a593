import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.generation.text_stream import text_pieces
from tests.data.support import byte_tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's: what is no piece is spelled in bytes, and the text's first space is dropped."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "▁", "▁a"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["</s>"])
    return TextTokenizer(backend, {"eos_token": "</s>"})


@pytest.mark.parametrize(
    ("make", "pieces"),
    [(byte_tokenizer, ["a", "é", "今", "b", "🙂"]), (sentencepiece_tokenizer, ["a", "é今b", "🙂"])],
)
def test_pieces_are_whole_characters_and_come_as_soon_as_they_are_sure(make, pieces):
    tokenizer = make()
    assert list(text_pieces(tokenizer.encode("aé今b🙂"), tokenizer)) == pieces


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_the_pieces_of_any_tokens_join_to_their_text(make):
    tokenizer = make()
    beyond_the_vocabulary = 999
    choices = [*tokenizer.encode("aé今 "), *range(256, tokenizer.vocab_size), beyond_the_vocabulary]
    for ids in np.random.RandomState(0).choice(choices, (1000, 8)).tolist():
        assert "".join(text_pieces(ids, tokenizer)) == tokenizer.decode(ids)
