"""Tokenizers of folders that have no tokenizer.json. This is the one place in `data` that may import Paddle."""

import sys
import warnings
from pathlib import Path
from typing import Any

from tokenizers import BertWordPieceTokenizer, Tokenizer, models, processors

from paddle_trainers.errors import UserError

_VOCABULARIES = ("sentencepiece.bpe.model", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


def _bert_tokenizer(vocabulary: Path, lowercase: bool) -> tuple[Tokenizer, dict[str, Any]]:
    try:
        pieces = BertWordPieceTokenizer(models.WordPiece.read_file(str(vocabulary)), lowercase=lowercase)
    except Exception as error:  # The library raises plain Exception.
        raise UserError(f"{vocabulary} is not a BERT vocabulary ({error}). Restore it from its source.") from error
    roles = ("pad", "unk", "cls", "sep", "mask")
    return Tokenizer.from_str(pieces.to_str()), {f"{role}_token": f"[{role.upper()}]" for role in roles}


def convert_tokenizer(folder: Path, config: dict[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """The folder's PaddleNLP tokenizer as a `tokenizers` one, and its special tokens by role."""
    vocabulary = next((folder / name for name in _VOCABULARIES if (folder / name).is_file()), None)
    if vocabulary is None:
        raise UserError(
            f"{folder} has no tokenizer: neither tokenizer.json nor any of {', '.join(_VOCABULARIES)}. "
            "Copy the model's tokenizer files there, or set tokenizer_name_or_path."
        )
    if vocabulary.name == "vocab.txt" and config.get("model_type") == "bert" and "tokenizer_class" not in config:
        return _bert_tokenizer(vocabulary, config.get("do_lower_case", True))

    import paddle_trainers.framework  # noqa: F401

    # isort: split
    from paddlenlp import transformers
    from paddlenlp.transformers.convert_slow_tokenizer import convert_slow_tokenizer
    from sentencepiece import sentencepiece_model_pb2

    # PaddleNLP's copy of this module does not import under protobuf 4 or newer.
    sys.modules.setdefault("paddlenlp.transformers.sentencepiece_model_pb2", sentencepiece_model_pb2)

    name = str(config.get("tokenizer_class", "")).removesuffix("Fast").replace("GPT2", "GPT")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if name == "LlamaTokenizer" and vocabulary.suffix == ".model":
                slow = transformers.LlamaTokenizer(str(vocabulary))
            else:
                slow = (
                    transformers.GPTTokenizer if name == "GPTTokenizer" else transformers.AutoTokenizer
                ).from_pretrained(str(folder))
            backend = convert_slow_tokenizer(slow)
    except Exception as error:  # PaddleNLP's loaders fail in many ways.
        raise UserError(
            f"Cannot use the tokenizer in {folder} ({str(error)[:200]!r}). Add a tokenizer.json to the folder: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) in transformers writes one."
        ) from error
    if config.get("add_bos_token", getattr(slow, "add_bos_token", False)):
        bos = slow.bos_token
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", f"{bos}:1", "$B:1"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return backend, slow.special_tokens_map
