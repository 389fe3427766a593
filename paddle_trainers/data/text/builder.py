"""How conversations become the rows of a store: the `RowBuilder`s of language models."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from os.path import commonprefix

import numpy as np

from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice
from paddle_trainers.data.build import COMMON_COLUMNS, RowBuilder, Split, row_identity
from paddle_trainers.data.io.cache import RowStore, RowWriter
from paddle_trainers.data.io.records import counted
from paddle_trainers.data.reading import SplitFiles
from paddle_trainers.data.text.conversation_tokenizer import (
    ConversationTokenizer,
    Cut,
    NeedsTemplate,
    RenderedExample,
    TokenizedRow,
)
from paddle_trainers.data.text.dataset import has_targets
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.reading import ConversationReader
from paddle_trainers.data.tokenizer.template import ChatTemplate
from paddle_trainers.data.tokenizer.template_choice import chosen_template, default_template, writes_date
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer

_CUT_WORDS = {Cut.PROMPT: "part of the prompt", Cut.TARGET: "the end of the target", Cut.TURNS: "whole turns"}


class TextBuilder(RowBuilder[ConversationReader]):
    """What the rows of causal and of encoder-decoder language models share."""

    columns = {**COMMON_COLUMNS, "trained": "i", "cuts": "B"}

    def __init__(self, settings: DataSettings, tokenizer: TextTokenizer) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.limits = {"src_length": settings.src_length, "max_length": settings.max_length}

    def describe_cuts(self, split: Split) -> str:
        cuts = split.store.column("cuts")[split.rows]
        counts = {words: np.count_nonzero(cuts & cut.value) for cut, words in _CUT_WORDS.items()}
        losses = [f"{count:,} lost {words}" for words, count in counts.items() if count]
        return f"{counted(np.count_nonzero(cuts), 'row')} truncated: {', '.join(losses)}" if losses else ""

    def notices(self, split: Split) -> list[str]:
        notices = [f"{split.name}: {text}" for text in split.store.facts["notices"]]
        adaptations = split.store.facts["adaptations"]
        if adaptations:
            notices.append(f"{split.name}: the chat template cannot write all of the data, so {'; '.join(adaptations)}")
        if not has_targets(split.store, split.rows):
            notices.append(f"{split.name}: not every row has a target, so it can be predicted but not scored")
        return notices


class CausalLMBuilder(TextBuilder):
    """Every split goes through the same chat template, or none. It is left in `tokenizer.chat_template`."""

    def __init__(self, settings: DataSettings, tokenizer: TextTokenizer) -> None:
        super().__init__(settings, tokenizer)
        self._template = chosen_template(settings, tokenizer)
        self.date = (settings.chat_template_date or date.today().isoformat()) if writes_date(self._template) else None

    def cache_key(self) -> object:
        return [self._template, self.date]

    def reader(self, files: SplitFiles) -> ConversationReader:
        return ConversationReader(files, self.settings)

    def write_rows(self, reader: ConversationReader, writer: RowWriter, examples: bool) -> dict[str, object]:
        """Without a template, starts again with the default one if any row needs one."""

        def write_with(source: str | None) -> dict[str, object]:
            template = ChatTemplate(source, self.tokenizer, self.date) if source else None
            row_tokenizer = ConversationTokenizer(self.settings, self.tokenizer, template, predict=reader.files.predict)
            return self.write_through(row_tokenizer, reader, writer, examples)

        try:
            return write_with(self._template)
        except NeedsTemplate:
            writer.clear()
            return write_with(default_template(self.tokenizer))

    def write_through(
        self, row_tokenizer: ConversationTokenizer, reader: ConversationReader, writer: RowWriter, examples: bool
    ) -> dict[str, object]:
        """One pass, with the template that `row_tokenizer` has."""
        return write_conversations(reader, row_tokenizer, writer, examples)

    def align_splits(self, stores: Mapping[str, RowStore]) -> list[str]:
        outdated = []
        if self._template is None and any(store.facts["chat"] for store in stores.values()):
            notice("there is no chat template to set the prompts apart from the answers, so the default one is used")
            self._template = default_template(self.tokenizer)
            outdated = [name for name, store in stores.items() if not store.facts["chat"]]
        self.tokenizer.chat_template = self._template
        return outdated


@dataclass
class RenderingFacts:
    """What a pass finds out about its rows, which the store keeps."""

    has_chat: bool = False
    has_text: bool = False
    max_token_id: int = 0
    adaptations: Counter[str] = field(default_factory=Counter)
    remarks: Counter[str] = field(default_factory=Counter)

    def note(self, example: RenderedExample) -> None:
        self.has_chat |= example.rendered is not None
        self.has_text |= example.conversation.text is not None
        if example.rendered:
            self.adaptations.update(example.rendered.adaptations)
            self.remarks.update(example.rendered.remarks)

    def of(self, reader: ConversationReader) -> dict[str, object]:
        """With what the reader has found."""
        remarks = [f"in {counted(rows, 'row')}, {text}" for text, rows in self.remarks.most_common(8)]
        return {
            "description": f"{reader.description}, chat template" if self.has_chat else reader.description,
            "chat": self.has_chat,
            "text": self.has_text,
            "max_token_id": self.max_token_id,
            "adaptations": [f"{text} ({counted(rows, 'row')})" for text, rows in sorted(self.adaptations.items())],
            "notices": reader.notices + remarks,
        }


def write_conversations(
    reader: ConversationReader, row_tokenizer: ConversationTokenizer, writer: RowWriter, examples: bool
) -> dict[str, object]:
    """One pass from the files to the store. Returns the facts of a store of conversations."""
    facts = RenderingFacts()
    for example, rows in row_tokenizer.encode(_rendered(reader, row_tokenizer)):
        facts.note(example)
        for row in rows:
            if example.answered and not _trains_a_token(row):
                reader.untargeted.add("a row", "its target has no tokens")
                continue
            conversation = example.conversation
            writer.add(
                tokens=row.tokens,
                trained=row.trained,
                whole_length=[row.whole_length],
                cuts=[row.cuts],
                identity=row_identity((conversation.messages, conversation.tools) if example.messages else row.tokens),
                example=_stored(row_tokenizer.for_generation(example, row), row) if examples else b"",
            )
            facts.max_token_id = max(facts.max_token_id, max(row.tokens))
    return facts.of(reader)


def _rendered(reader: ConversationReader, row_tokenizer: ConversationTokenizer) -> Iterator[RenderedExample]:
    # Each pass of the reader has a `bad` of its own.
    for example in row_tokenizer.render_rows(reader, lambda where, error: reader.bad.add(where, error)):
        # Once the run is bound to stop, the remaining rows are only checked.
        if reader.settings.skip_bad_rows or not reader.bad.count:
            yield example


def _trains_a_token(row: TokenizedRow) -> bool:
    """Whether the last answer has a token to predict. A row's first token never is one."""
    start, end = row.trained[-2:]
    return end > max(start, 1)


def _stored(example: Example, row: TokenizedRow) -> bytes:
    """As `TokenDataset.example` reads it back. Of the prompt, only what the row's own tokens lack is stored."""
    shared = len(commonprefix([example.prompt_ids, row.tokens]))
    stored = [shared, example.prompt_ids[shared:], example.src, example.tgt, example.references]
    return json.dumps(stored, ensure_ascii=False).encode()
