"""Tokenizers of folders that have no tokenizer.json. This is the one place in `data` that may import Paddle."""

import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, BertWordPieceTokenizer, Tokenizer, models, processors

from paddle_trainers.errors import UserError

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedTokenizer

_VOCABULARIES = ("sentencepiece.bpe.model", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


def convert_tokenizer(folder: Path, config: dict[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """The folder's PaddleNLP tokenizer as a `tokenizers` one, and its own settings, such as its special tokens."""
    vocabularies = [folder / name for name in _VOCABULARIES if (folder / name).is_file()]
    if not vocabularies:
        raise UserError(
            f"{folder} has no tokenizer: neither tokenizer.json nor any of {', '.join(_VOCABULARIES)}. "
            "Copy the model's tokenizer files there, or set tokenizer_name_or_path."
        )
    vocabulary = vocabularies[0]
    if vocabulary.name == "vocab.txt" and config.get("model_type") == "bert" and "tokenizer_class" not in config:
        return _bert_tokenizer(vocabulary, config.get("do_lower_case", True))

    backend, slow = _convert_with_paddlenlp(vocabulary, str(config.get("tokenizer_class", "")))
    if config.get("add_bos_token", getattr(slow, "add_bos_token", False)):
        bos = slow.bos_token
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", f"{bos}:1", "$B:1"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    own_settings = _apply_model_file(backend, vocabulary) if type(slow).__name__ == "LlamaTokenizer" else {}
    return backend, {**slow.special_tokens_map, **own_settings}


def _apply_model_file(backend: Tokenizer, vocabulary: Path) -> dict[str, bool]:
    """Adds the pieces that are never split. Returns the model's setting of the prefix space, if it is unusual."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]  # made at import

    model = ModelProto.FromString(vocabulary.read_bytes())
    for piece in model.pieces:
        if piece.type in (piece.CONTROL, piece.USER_DEFINED):
            backend.add_tokens([AddedToken(piece.piece, normalized=False, special=piece.type == piece.CONTROL)])
    return {} if model.normalizer_spec.add_dummy_prefix else {"add_prefix_space": False}


def _bert_tokenizer(vocabulary: Path, lowercase: bool) -> tuple[Tokenizer, dict[str, str]]:
    try:
        pieces = BertWordPieceTokenizer(models.WordPiece.read_file(str(vocabulary)), lowercase=lowercase)
    except Exception as error:  # The library raises plain Exception.
        raise UserError(f"{vocabulary} is not a BERT vocabulary ({error}). Restore it from its source.") from error
    special_tokens = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    return Tokenizer.from_str(pieces.to_str()), special_tokens


def _convert_with_paddlenlp(vocabulary: Path, class_name: str) -> tuple[Tokenizer, "PretrainedTokenizer"]:
    """The converted tokenizer, and PaddleNLP's own."""
    import paddle_trainers.framework  # noqa: F401

    # isort: split
    from paddlenlp import transformers
    from paddlenlp.transformers.convert_slow_tokenizer import convert_slow_tokenizer
    from sentencepiece import sentencepiece_model_pb2

    # PaddleNLP's copy of this module does not import under protobuf 4 or newer.
    sys.modules.setdefault("paddlenlp.transformers.sentencepiece_model_pb2", sentencepiece_model_pb2)

    folder = vocabulary.parent
    class_name = class_name.removesuffix("Fast")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if class_name == "LlamaTokenizer" and vocabulary.suffix == ".model":
                slow = transformers.LlamaTokenizer(str(vocabulary))
            elif class_name in ("GPTTokenizer", "GPT2Tokenizer"):
                slow = transformers.GPTTokenizer.from_pretrained(str(folder))
            else:
                slow = transformers.AutoTokenizer.from_pretrained(str(folder))
            return convert_slow_tokenizer(slow), slow
    except Exception as error:  # PaddleNLP's loaders fail in many ways.
        raise UserError(
            f"Cannot use the tokenizer in {folder} ({str(error)[:200]!r}). Add a tokenizer.json to the folder: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) in transformers writes one."
        ) from error
