"""From data files to the rows of an encoder-decoder. The cache holds a source's tokens, then its target's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from paddle_trainers.config.data import PLAIN_PROMPT, DataSettings
from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.io.cache import RowStore, cached_rows, file_digest
from paddle_trainers.data.io.files import check_is_file, data_suffix
from paddle_trainers.data.io.records import RowError, read_options
from paddle_trainers.data.text import prepare, tokenizing
from paddle_trainers.data.text.conversation_tokenizer import ConversationTokenizer, RenderedExample, TokenRow
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.shapes import Conversation, prompt_only
from paddle_trainers.data.text.turns import is_trained
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError


class Seq2SeqTokenizer(ConversationTokenizer):
    """A source keeps its start, where a task's prefix is. Neither side is longer than the model's `positions`."""

    def __init__(
        self, settings: DataSettings, codec: TextTokenizer, positions: int | None, *, predict: bool = False
    ) -> None:
        super().__init__(settings, codec, None, predict=predict)
        self._positions = positions or settings.max_length

    def draft(self, conversation: Conversation) -> RenderedExample:
        """A conversation's last answer is the target, and the turns before it are the source, as `role: text` lines."""
        turns = conversation.messages
        if conversation.text is not None:
            raise RowError("it is plain text, and an encoder-decoder needs a source and a target")
        if conversation.tools or any("tool_calls" in turn for turn in turns):
            raise RowError("it uses tools, which only a chat template can write")
        answered = is_trained(turns[-1]) if self._predict else conversation.has_target
        end = max(index for index, turn in enumerate(turns) if is_trained(turn)) if answered else len(turns)
        if not end:
            raise RowError("no turn comes before its answer, so it has no source")
        source = (
            "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns[:end]) if end > 1 else turns[0]["content"]
        )
        messages = [*prompt_only(source).messages, *turns[end : end + 1]]
        return super().draft(replace(conversation, messages=messages, needs_template=False))

    @cached_property
    def _ending(self) -> int:
        """How many tokens follow a source's own words: the rest of the template, and the tokenizer's closing ones."""
        rest = self.settings.prompt_template.rpartition(PLAIN_PROMPT)[2]
        return len(self.codec.encode(rest)) - len(self.codec.leading_ids)

    def _pair_row(self, prompt: list[int], target: list[int]) -> TokenRow:
        target = [*self.codec.leading_ids, *target, self.codec.eos_id] if target else []
        whole_length, cuts = len(prompt) + len(target), list[str]()
        room = min(self._prompt_room(len(target)), self._positions)
        if len(prompt) > room:
            ending = min(self._ending, room // 2)
            prompt = prompt[: room - ending] + prompt[len(prompt) - ending :]
            cuts.append("prompt")
        room = min(self.settings.max_length - len(prompt), self._positions)
        cuts += ["target"] * (len(target) > room)
        tokens = prompt + target[:room]
        return TokenRow(tokens, [len(prompt), len(tokens)], len(prompt), whole_length, tuple(cuts))

    def with_sources(self, examples: Iterable[Example]) -> Iterator[Example]:
        """The examples, each with the ids that training would have made of its `src`."""
        examples = list(examples)
        drafts = (self.draft(prompt_only(example.src)) for example in examples)
        for example, (_, (row,)) in zip(examples, self.encode(drafts), strict=True):
            if row.cuts:
                notice("a source is too long for src_length, max_length or the model, and has lost its end")
            yield replace(example, prompt_ids=row.tokens[: row.prompt_length])


class Seq2SeqDataset(TokenDataset):
    """An item is the source in `input_ids`, and the target in `labels`."""

    def _row(self, row: int) -> dict[str, np.ndarray]:
        tokens, trained = self.store.row("tokens", row).astype(np.int64), self.store.row("trained", row)
        if not len(trained):
            return {"input_ids": tokens[:-1], "labels": np.array([IGNORE_INDEX])}
        return {"input_ids": tokens[: trained[0]], "labels": tokens[trained[0] :]}


def check_seq2seq_settings(settings: DataSettings) -> None:
    for name in ("chat_template", "autoregressive", "zero_padding", "greedy_zero_padding"):
        if getattr(settings, name) not in (None, False, "none"):
            raise UserError(f"{name} is for causal language models, and this is an encoder-decoder. Remove it.")


def _tokenize(
    files: Sequence[Path], settings: DataSettings, codec: TextTokenizer, positions: int | None, split: str
) -> RowStore:
    examples, predict = split != "train" or settings.dev_fraction > 0, split == "test"
    for file in files:
        check_is_file(file)
    key = [
        [(file_digest(file), data_suffix(file)) for file in files],
        [codec.fingerprint, asdict(read_options(settings)), "pairs", positions, examples, predict],
        [getattr(settings, name) for name in tokenizing._KEYED_SETTINGS],
    ]
    encoder = Seq2SeqTokenizer(settings, codec, positions, predict=predict)
    write = partial(tokenizing._write_rows, files, encoder, examples=examples, predict=predict)
    return cached_rows(key, tokenizing._COLUMNS, write)


def prepare_seq2seq(
    settings: DataSettings, codec: TextTokenizer, splits: Sequence[str], *, seed: int, positions: int | None
) -> dict[str, TokenDataset]:
    """As `prepare`, for an encoder-decoder."""
    check_seq2seq_settings(settings)
    datasets: dict[str, TokenDataset] = {}
    for split, files in prepare.choose_files(settings, splits).items():
        store = _tokenize(files, settings, codec, positions, split)
        rows = prepare.choose_rows(len(store), split, settings, seed)
        datasets[split] = Seq2SeqDataset(store, rows, tuple(dict.fromkeys([codec.eos_id, *codec.model_stop_ids])))
        prepare.report(split, files, datasets[split])
        if cuts := prepare.describe_cuts(datasets[split]):
            notice(f"{split}: {cuts} (src_length {settings.src_length}, max_length {settings.max_length})")
    prepare.report_overlap(datasets)
    return datasets
