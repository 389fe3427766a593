"""Turns tokens into text as they come, in pieces that join to the text of them all."""

import re
from collections.abc import Iterable, Iterator

from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def text_pieces(tokens: Iterable[int], tokenizer: TextTokenizer) -> Iterator[str]:
    """Text waits while a later token may still change it. A token's text also depends on those before it."""
    ids = []
    shown = 0
    for token in tokens:
        ids.append(token)
        if _may_be_within_bytes(token, tokenizer):
            continue
        settled = tokenizer.decode(ids).rstrip(_HALF_A_CHARACTER)
        if len(settled) > shown:
            yield settled[shown:]
            shown = len(settled)
    rest = tokenizer.decode(ids)[shown:]
    if rest:
        yield rest


def _may_be_within_bytes(token: int, tokenizer: TextTokenizer) -> bool:
    """SentencePiece's byte tokens are decoded by runs, and one wrong byte replaces every character of its run.

    A token without text, such as a special one, does not end a run. The `DecodeStream` of `tokenizers` fails on both.
    """
    return not tokenizer.decode([token]) or bool(_BYTE_TOKEN.fullmatch(tokenizer.backend.id_to_token(token)))
