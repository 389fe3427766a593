"""From data files to the rows of an encoder-decoder. The cache holds a source's tokens, then its target's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from paddle_trainers.config.data import PLAIN_PROMPT, DataSettings
from paddle_trainers.config.keys import keys_of
from paddle_trainers.config.task_names import refuse_keys_of_other_tasks
from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.build import build_splits
from paddle_trainers.data.io.cache import RowWriter
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.reading import SplitFiles
from paddle_trainers.data.text.builder import TextBuilder, write_conversations
from paddle_trainers.data.text.conversation import Conversation, last_answer, prompt_only
from paddle_trainers.data.text.conversation_tokenizer import ConversationTokenizer, Cut, TokenizedRow
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.plain import Seq2SeqEncoder
from paddle_trainers.data.text.prompts import stop_ids
from paddle_trainers.data.text.reading import ConversationReader
from paddle_trainers.data.tokenizer.messages import is_trained
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.data.tokenizer.thoughts import as_written_after


def prepare_seq2seq(
    settings: DataSettings, tokenizer: TextTokenizer, splits: Sequence[str], *, seed: int, positions: int | None
) -> dict[str, TokenDataset]:
    """As `prepare`, for an encoder-decoder that has `positions` on either side."""
    check_seq2seq_settings(settings)
    built = build_splits(Seq2SeqBuilder(settings, tokenizer, positions), splits, seed)
    ends = stop_ids(settings, tokenizer, chat=False)
    return {name: Seq2SeqDataset(split.store, split.rows, ends) for name, split in built.items()}


def check_seq2seq_settings(settings: DataSettings) -> None:
    refuse_keys_of_other_tasks(settings, keys_of(DataSettings).values(), "seq2seq")


class Seq2SeqReader(ConversationReader):
    """Gives each conversation as one source and at most one target."""

    def __iter__(self) -> Iterator[tuple[str, Conversation]]:
        for where, conversation in super().__iter__():
            try:
                pair = self._as_pair(conversation)
            except RowError as error:
                self.bad.add(where, error)
            else:
                yield where, pair

    def _as_pair(self, conversation: Conversation) -> Conversation:
        """The last answer is the target, and the turns before it are the source, as `role: text` lines."""
        turns = conversation.messages
        if conversation.text is not None:
            raise RowError("it is plain text, and an encoder-decoder needs a source and a target")
        if conversation.tools or any("tool_calls" in turn for turn in turns):
            raise RowError("it uses tools, which only a chat template can write")
        answered = is_trained(turns[-1]) if self.files.predict else conversation.has_target
        source_turns = last_answer(turns) if answered else len(turns)
        if source_turns == 0:
            raise RowError("no turn comes before its answer, so it has no source")
        if source_turns == 1:
            source = turns[0]["content"]
        else:
            source = "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns[:source_turns])
        pair = prompt_only(source)
        pair.references = conversation.references
        if answered:
            pair.messages.append({"role": "assistant", "content": as_written_after("", turns[source_turns])})
        return pair


class Seq2SeqTokenizer(ConversationTokenizer):
    """A source keeps its start, where a task's prefix is. Neither side is longer than the model's `positions`."""

    def __init__(
        self, settings: DataSettings, tokenizer: TextTokenizer, positions: int | None, *, predict: bool = False
    ) -> None:
        super().__init__(settings, tokenizer, None, predict=predict)
        self.plain = Seq2SeqEncoder(tokenizer)
        self._positions = positions or settings.max_length

    def pair_row(self, prompt: list[int], target: list[int]) -> TokenizedRow:
        if target:
            target = [*target, self.tokenizer.eos_id]
        whole_length = len(prompt) + len(target)
        cuts = Cut.NOTHING
        source_room = min(self.prompt_room(len(target)), self._positions)
        if len(prompt) > source_room:
            ending = min(self._ending_length, source_room // 2)
            prompt = prompt[: source_room - ending] + prompt[len(prompt) - ending :]
            cuts |= Cut.PROMPT
        target_room = min(self.settings.max_length - len(prompt), self._positions)
        if len(target) > target_room:
            cuts |= Cut.TARGET
        tokens = prompt + target[:target_room]
        return TokenizedRow(tokens, [len(prompt), len(tokens)], len(prompt), whole_length, cuts)

    def with_sources(self, examples: Iterable[Example]) -> Iterator[Example]:
        """The examples, each with the ids that training would have made of its `src`."""
        examples = list(examples)
        rendered = (self.render(prompt_only(example.src)) for example in examples)
        for example, (_, (row,)) in zip(examples, self.encode(rendered), strict=True):
            if row.cuts:
                notice("a source is too long for src_length, max_length or the model, and has lost its end")
            yield replace(example, prompt_ids=row.tokens[: row.prompt_length])

    @cached_property
    def _ending_length(self) -> int:
        """How many tokens follow a source's own words: the rest of the template, and the tokenizer's closing ones."""
        _, _, rest = self.settings.prompt_template.rpartition(PLAIN_PROMPT)
        return len(self.tokenizer.encode(rest)) - len(self.tokenizer.leading_ids)


class Seq2SeqBuilder(TextBuilder):
    def __init__(self, settings: DataSettings, tokenizer: TextTokenizer, positions: int | None) -> None:
        super().__init__(settings, tokenizer)
        self._positions = positions

    def cache_key(self) -> object:
        return self._positions

    def reader(self, files: SplitFiles) -> Seq2SeqReader:
        return Seq2SeqReader(files, self.settings)

    def write_rows(self, reader: ConversationReader, writer: RowWriter, examples: bool) -> dict[str, object]:
        row_tokenizer = Seq2SeqTokenizer(self.settings, self.tokenizer, self._positions, predict=reader.files.predict)
        return write_conversations(reader, row_tokenizer, writer, examples)


class Seq2SeqDataset(TokenDataset):
    """An item is the source in `input_ids`, and the target in `labels`."""

    def item_of_row(self, row: int) -> dict[str, np.ndarray]:
        tokens = self.store.row("tokens", row).astype(np.int64)
        trained = self.store.row("trained", row)
        if not len(trained):
            return {"input_ids": tokens[:-1], "labels": np.array([IGNORE_INDEX])}
        target_start = trained[0]
        return {"input_ids": tokens[:target_start], "labels": tokens[target_start:]}
