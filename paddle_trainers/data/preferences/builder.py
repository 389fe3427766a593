"""How preferences become the rows of a store."""

from itertools import accumulate, chain, pairwise

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.build import Split, row_identity
from paddle_trainers.data.io.cache import RowWriter
from paddle_trainers.data.io.records import counted
from paddle_trainers.data.preferences.reading import PreferenceReader
from paddle_trainers.data.preferences.tokenizing import PreferenceTokenizer, TokenizedAnswers, has_equal_answers
from paddle_trainers.data.reading import SplitFiles
from paddle_trainers.data.text.builder import CausalLMBuilder, RenderingFacts
from paddle_trainers.data.text.conversation_tokenizer import ConversationTokenizer
from paddle_trainers.data.text.reading import ConversationReader
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError


class PreferenceBuilder(CausalLMBuilder):
    """A row's `tokens` are its prompt and then its answers, and `trained` has each answer's start and end."""

    columns = {**CausalLMBuilder.columns, "desirable": "B"}

    def __init__(
        self, settings: DataSettings, tokenizer: TextTokenizer, task: str, max_pair_length: int | None = None
    ) -> None:
        super().__init__(settings, tokenizer)
        self.task = task
        self.max_pair_length = max_pair_length
        if max_pair_length:
            self.limits = {**self.limits, "max_pair_length": max_pair_length}

    def cache_key(self) -> object:
        return [super().cache_key(), self.task, self.max_pair_length]

    def reader(self, files: SplitFiles) -> ConversationReader:
        return PreferenceReader(files, self.settings, self.task)

    def write_through(
        self, row_tokenizer: ConversationTokenizer, reader: ConversationReader, writer: RowWriter, examples: bool
    ) -> dict[str, object]:
        tokenizer = PreferenceTokenizer(row_tokenizer, self.max_pair_length, paired=self.task == "dpo")
        facts = RenderingFacts()
        made_equal = 0
        # Each pass of the reader has a `bad` of its own.
        for example, rows in tokenizer.encode(reader, lambda where, error: reader.bad.add(where, error)):
            facts.note(example)
            if has_equal_answers(rows):
                made_equal += 1
                continue
            for row in rows:
                _write(row, writer)
                facts.max_token_id = max(facts.max_token_id, *chain(row.prompt, *row.answers))
        if not writer.rows and not reader.bad.count:
            advice = "Raise max_length." if made_equal else "Check the columns."
            raise UserError(f"In every pair of {reader.files.origin}, the two answers are or become equal. {advice}")
        return {**facts.of(reader), "made_equal": made_equal}

    def notices(self, split: Split) -> list[str]:
        notices = super().notices(split)
        made_equal = split.store.facts["made_equal"]
        if made_equal:
            notices.append(f"{split.name}: left out {counted(made_equal, 'pair')} whose answers are equal once cut")
        labels = set(split.store.column("desirable")[split.rows].tolist()) if self.task == "kto" else set()
        if len(labels) == 1:
            notices.append(f"{split.name}: every answer is {'desirable' if labels.pop() else 'undesirable'}")
        return notices


def _write(row: TokenizedAnswers, writer: RowWriter) -> None:
    edges = accumulate(map(len, [row.prompt, *row.answers]))
    writer.add(
        tokens=list(chain(row.prompt, *row.answers)),
        trained=list(chain.from_iterable(pairwise(edges))),
        desirable=row.desirable,
        whole_length=[row.whole_length],
        cuts=[row.cuts],
        identity=row_identity((row.prompt, row.answers)),
        example=b"",
    )
