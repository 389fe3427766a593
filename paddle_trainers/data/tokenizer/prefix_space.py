"""Where a SentencePiece tokenizer of Llama's kind puts a space that the text does not have."""

from collections.abc import Mapping

from tokenizers import Tokenizer, decoders, pre_tokenizers

SPACE = "▁"


def apply_space_settings(backend: Tokenizer, config: Mapping[str, object]) -> None:
    """Honours `legacy` and `add_prefix_space` as `transformers` 5 does. With neither, the tokenizer stays as it is."""
    is_llamas = str(config.get("tokenizer_class")).removesuffix("Fast") == "LlamaTokenizer"
    has_settings = "legacy" in config or "add_prefix_space" in config
    keeps_its_file = config.get("model_type") in ("phi3", "ernie4_5")  # there too, whatever class they name
    if not (is_llamas and has_settings) or keeps_its_file or not _spells_spaces_as_pieces(backend):
        return
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if config.get("add_prefix_space", True):
        scheme = "always" if config.get("legacy") else "first"
        decoding.append(decoders.Strip(" ", left=1))
    else:
        scheme = "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(decoding)


def _spells_spaces_as_pieces(backend: Tokenizer) -> bool:
    """Some byte-level tokenizers name Llama's class too."""
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        return True
    return backend.normalizer is not None and SPACE in backend.normalizer.normalize_str("a b")
