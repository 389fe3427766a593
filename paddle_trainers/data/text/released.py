"""The rules by which release 0.1.0 made tokens of rows. Nothing is trained by them.

Its checkpoints know their data only by a hash of those tokens. Making them again tells the same data, which today's
rules may tokenise otherwise, from data that has changed.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.build import RowBuilder, build_splits
from paddle_trainers.data.io.cache import RowWriter
from paddle_trainers.data.io.records import ReleasedSettings
from paddle_trainers.data.reading import SplitFiles
from paddle_trainers.data.text.builder import CausalLMBuilder, write_conversations
from paddle_trainers.data.text.conversation_tokenizer import ConversationTokenizer, NeedsTemplate
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.text.plain import PlainEncoder, TokenRows
from paddle_trainers.data.text.reading import ConversationFile, ConversationReader, Samples
from paddle_trainers.data.text.seq2seq import Seq2SeqBuilder, Seq2SeqReader, Seq2SeqTokenizer
from paddle_trainers.data.tokenizer.released_layout import ReleasedLayout
from paddle_trainers.data.tokenizer.template import ChatTemplate
from paddle_trainers.data.tokenizer.template_choice import default_template, writes_date
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError


@dataclass
class ReleasedRows:
    """A run's training data, with the settings and the tokenizer that were given to `prepare` or `prepare_seq2seq`."""

    settings: DataSettings
    tokenizer: TextTokenizer
    seed: int
    is_seq2seq: bool = False
    positions: int | None = None

    def has_tokenizer(self, saved: TextTokenizer) -> bool:
        """Where the release saw plain pairs, today's rules may see conversations, and add the default template."""
        template = self.tokenizer.chat_template
        is_added = saved.chat_template is None and not self.settings.chat_template
        same_template = template == saved.chat_template or (is_added and template == default_template(self.tokenizer))
        return same_template and saved.backend.get_vocab() == self.tokenizer.backend.get_vocab()

    def replays(self, saved: TextTokenizer, days: Iterable[str]) -> Iterator[TokenDataset]:
        dates: Iterable[str | None] = days if writes_date(saved.chat_template) else [None]
        with suppress(UserError):  # The release could not have read this data.
            for day in dates:
                yield self._replay(saved, day)

    def _replay(self, tokenizer: TextTokenizer, day: str | None) -> TokenDataset:
        settings = ReleasedSettings.copy_of(self.settings)
        settings = replace(settings, chat_template=None, chat_template_kwargs=None, chat_template_date=day)
        builder: RowBuilder[ConversationReader]
        if self.is_seq2seq:
            builder = _ReleasedSeq2SeqBuilder(settings, tokenizer, self.positions)
        else:
            builder = _ReleasedCausalLMBuilder(settings, tokenizer)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # the run has reported its own rows
            train = build_splits(builder, ["train"], self.seed)["train"]
        dataset = TokenDataset(train.store, train.rows, stop_ids=())
        if settings.zero_padding or settings.greedy_zero_padding:
            dataset = dataset.packed(settings.max_length, settings.greedy_zero_padding)
        return dataset


class _File(ConversationFile):
    """It read no mark but a turn's `weight`, and no `context` as an input."""

    turn_flags = {"weight": False}
    mark_columns = ()

    def _stand_in_columns(self, samples: Samples) -> dict[str, str]:
        return {"label": "", "is_system": "", "chat_template_kwargs": ""}


class _Reader(ConversationReader):
    def _open(self, path: Path) -> ConversationFile:
        return _File(path, self.settings, self.bad)


class _Encoder(PlainEncoder):
    """It tokenised each text by itself, whatever special tokens that had."""

    def without_bos(self, text: str) -> str:
        return text

    def texts(self, texts: Sequence[str]) -> TokenRows:
        return self.tokenizer.encode_many(texts)

    def prompts(self, prompts: Sequence[str]) -> TokenRows:
        return self.tokenizer.encode_many(prompts)

    def targets(self, pairs: Sequence[tuple[str, str]]) -> TokenRows:
        return self._encode([target for _, target in pairs])


class _ReleasedCausalLMBuilder(CausalLMBuilder):
    """With the tokenizer's own template, or none. The cache tells builders apart by their class's name."""

    def reader(self, files: SplitFiles) -> ConversationReader:
        return _Reader(files, self.settings)

    def write_rows(self, reader: ConversationReader, writer: RowWriter, examples: bool) -> dict[str, object]:
        source = self.tokenizer.chat_template
        template = ChatTemplate(source, self.tokenizer, self.date, ReleasedLayout) if source else None
        row_tokenizer = ConversationTokenizer(self.settings, self.tokenizer, template)
        row_tokenizer.plain = _Encoder(self.tokenizer)
        try:
            return write_conversations(reader, row_tokenizer, writer, examples=False)
        except NeedsTemplate:
            raise UserError("The data needs a chat template, and the run had none.") from None


class _Seq2SeqReader(_Reader, Seq2SeqReader):
    pass


class _Seq2SeqEncoder(_Encoder):
    def targets(self, pairs: Sequence[tuple[str, str]]) -> TokenRows:
        return [self.tokenizer.leading_ids + ids if ids else [] for ids in super().targets(pairs)]


class _ReleasedSeq2SeqBuilder(Seq2SeqBuilder):
    def reader(self, files: SplitFiles) -> Seq2SeqReader:
        return _Seq2SeqReader(files, self.settings)

    def write_rows(self, reader: ConversationReader, writer: RowWriter, examples: bool) -> dict[str, object]:
        row_tokenizer = Seq2SeqTokenizer(self.settings, self.tokenizer, self._positions)
        row_tokenizer.plain = _Seq2SeqEncoder(self.tokenizer)
        return write_conversations(reader, row_tokenizer, writer, examples=False)
