"""A run's tokenizer and its chat template, in GGUF's keys."""

import json
import re

from gguf import GGUFWriter, TokenType

from paddle_trainers.checkpoint.export.llama_cpp.prompts import PromptLayout
from paddle_trainers.checkpoint.export.llama_cpp.tokenizer_kinds import SENTENCEPIECE, tokenizer_kind, unknown_tokenizer
from paddle_trainers.checkpoint.export.source import ExportSource
from paddle_trainers.data.tokenizer.prefix_space import SPACE

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_IDLE_MERGE = "<none> <none>"  # llama.cpp refuses a byte-level tokenizer that has no merge
# GGUF cannot say that a token takes the white space after it. llama.cpp has that for a model of this name, where it
# holds for every added token but these.
_STRIPPING_NAME = "Phi-3"
_NEVER_STRIPPING = {"<unk>", "<s>", "<|endoftext|>"}


class Vocabulary:
    """Refuses a tokenizer that llama.cpp does not have. `limits` tell the user where it differs all the same.

    `added_bos` is the token that llama.cpp puts before a prompt, or empty.
    """

    def __init__(self, source: ExportSource, layout: PromptLayout) -> None:
        self._tokenizer = source.tokenizer
        self._backend = source.tokenizer.backend
        description = json.loads(self._backend.to_str())
        self._kind = tokenizer_kind(description)
        self._model = description["model"]
        self._layout = layout
        self._stop_ids = layout.stop_ids
        self.stop_tokens: list[str] = [self._backend.id_to_token(index) for index in layout.stop_ids]
        self.limits: list[str] = []

        # SentencePiece's runs of spaces may be listed as added tokens, but a text reaches them through the merges.
        self._added = {
            token["content"]: token
            for token in description["added_tokens"]
            if token["special"] or self._kind != SENTENCEPIECE or SPACE not in token["content"]
        }
        not_stripping = {text for text, token in self._added.items() if not token["rstrip"]}
        self._strips = not_stripping == _NEVER_STRIPPING and "</s>" in self._added

        prompts = layout.examples()
        self.added_bos = self._find_added_bos(prompts, trained_on_chat=source.chat)
        self._adds_space = self._choose_space(prompts)

    def _find_added_bos(self, prompts: list[str], *, trained_on_chat: bool) -> str:
        """Training takes a chat template's text as it is, so there is no BOS unless the template writes it."""
        leading = [self._backend.id_to_token(index) for index in self._tokenizer.leading_ids]
        if leading not in ([], [self._tokenizer.special_tokens.get("bos_token")]):
            raise unknown_tokenizer(f"begins each text with {leading}, which is not its bos_token")
        bos = "".join(leading)
        return "" if trained_on_chat and not all(prompt.startswith(bos) for prompt in prompts) else bos

    def _choose_space(self, prompts: list[str]) -> bool:
        """llama.cpp puts a space before every stretch of text between added tokens, or before none.

        Tokenizers have more ways than these two, so take the one that gives the run's prompts their own tokens.
        """
        usual = self._kind == SENTENCEPIECE and self._tokens("a") != self._stretch_tokens("a", adds_space=False)
        expected = [self._tokens(prompt) for prompt in prompts]
        for adds_space in (usual, False):
            if [self._llama_cpp_tokens(prompt, adds_space) for prompt in prompts] == expected:
                return adds_space
        self.limits.append("llama.cpp treats the white space beside special tokens otherwise than training did.")
        return usual

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, special_tokens=False)

    def _llama_cpp_tokens(self, text: str, adds_space: bool) -> list[int]:
        added = "|".join(map(re.escape, sorted(self._added, key=len, reverse=True)))
        stretch, *rest = re.split(f"({added})", text)
        ids = self._stretch_tokens(stretch, adds_space)
        for token, stretch in zip(rest[::2], rest[1::2], strict=True):
            strips = self._strips and token not in _NEVER_STRIPPING
            ids.append(self._added[token]["id"])
            ids += self._stretch_tokens(stretch.lstrip() if strips else stretch, adds_space)
        return ids

    def _stretch_tokens(self, text: str, adds_space: bool) -> list[int]:
        if self._kind != SENTENCEPIECE or not text:
            return self._tokens(text)
        spelled = (SPACE if adds_space else "") + text.replace(" ", SPACE)
        return [token.id for token in self._backend.model.tokenize(spelled)]

    def add_to(self, writer: GGUFWriter, size: int) -> None:
        """`size` is the number of rows of the model's embedding, which may have spare ones."""
        tokens = [self._backend.id_to_token(index) for index in range(size)]
        writer.add_token_list([token or f"[unused row {index}]" for index, token in enumerate(tokens)])
        writer.add_token_types([self._token_type(token) for token in tokens])
        if self._kind == SENTENCEPIECE:
            writer.add_tokenizer_model("llama")
            writer.add_token_scores(self._scores(tokens))
            writer.add_add_space_prefix(self._adds_space)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._kind)
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]] or [_IDLE_MERGE])
        if self._strips:
            writer.add_name(_STRIPPING_NAME)
        self._add_special_tokens(writer)
        writer.add_chat_template(self._layout.jinja())

    def _token_type(self, token: str | None) -> TokenType:
        if not token:
            return TokenType.UNUSED
        if token == self._model["unk_token"] and self._kind == SENTENCEPIECE:
            return TokenType.UNKNOWN
        if token in self._added:
            return TokenType.CONTROL if self._added[token]["special"] else TokenType.USER_DEFINED
        return TokenType.BYTE if self._kind == SENTENCEPIECE and _BYTE_TOKEN.fullmatch(token) else TokenType.NORMAL

    def _scores(self, tokens: list[str | None]) -> list[float]:
        """llama.cpp first joins the pair whose token has the highest score, as the merges first join the earliest."""
        merges = self._model["merges"]
        ranks: dict[str | None, int] = {}
        for rank, pair in enumerate(merges):
            ranks.setdefault("".join(pair), rank)
        return [-float(ranks.get(token, len(merges))) for token in tokens]

    def _add_special_tokens(self, writer: GGUFWriter) -> None:
        tokenizer = self._tokenizer
        ids = {role: self._backend.token_to_id(token) for role, token in tokenizer.special_tokens.items()}
        writer.add_bos_token_id(ids.get("bos_token", tokenizer.eos_id))  # llama.cpp's default is some other token
        writer.add_eos_token_id(tokenizer.eos_id)
        writer.add_pad_token_id(tokenizer.pad_id)
        if "unk_token" in ids:
            writer.add_unk_token_id(ids["unk_token"])
        # Besides EOS, llama.cpp stops at the end of a turn and at the end of a message.
        other_stops = [index for index in self._stop_ids if index != tokenizer.eos_id]
        for add_stop, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False):
            add_stop(index)
        writer.add_add_bos_token(bool(self.added_bos))
        writer.add_add_eos_token(False)
