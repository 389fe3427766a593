"""Preferences to tokens: one prompt for all the answers, and what is cut to fit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, cast

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.batching.answers import common_length
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.preferences.record import Preference
from paddle_trainers.data.text.conversation import Conversation
from paddle_trainers.data.text.conversation_tokenizer import ConversationTokenizer, Cut, RenderedExample, TokenizedRow

_UNCUT = 2**30


class TokenizedAnswers(NamedTuple):
    prompt: list[int]
    answers: list[list[int]]
    whole_length: int  # of the prompt and the longest answer, before any cut
    cuts: Cut
    desirable: list[bool]


@dataclass
class _Candidate(Conversation):
    """One of a row's conversations, on its way through the template and the tokenizer."""

    row_number: int = 0
    where: str = ""
    source: Preference | None = None


class PreferenceTokenizer:
    """Tokenises each answer whole, as supervised tuning would, and then cuts them so that they keep one prompt.

    `max_length` is the limit for the prompt and one answer, and `max_pair_length` for the prompt and both.
    """

    def __init__(self, single: ConversationTokenizer, max_pair_length: int | None, *, paired: bool) -> None:
        self.single = single
        self.settings = single.settings
        self.max_pair_length = max_pair_length
        self.paired = paired
        self._uncut = self._with_limits(replace(self.settings, src_length=_UNCUT, max_length=2 * _UNCUT))

    def _with_limits(self, settings: DataSettings) -> ConversationTokenizer:
        return ConversationTokenizer(settings, self.single.tokenizer, self.single.template)

    def encode(
        self, rows: Iterable[tuple[str, Conversation]], on_bad: Callable[[str, RowError], None]
    ) -> Iterator[tuple[RenderedExample, list[TokenizedAnswers]]]:
        """Each row as a pair; or unless `paired`, as each of its answers. Pairs of equal answers are passed over."""
        bad_places: set[str] = set()

        def on_first_fault(where: str, error: RowError) -> None:
            if where not in bad_places:
                bad_places.add(where)
                on_bad(where, error)

        encoded = self._uncut.encode(self._uncut.render_rows(_candidates(rows), on_first_fault))
        for _, group in groupby(encoded, key=lambda each: cast(_Candidate, each[0].conversation).row_number):
            examples, token_rows = zip(*group, strict=True)
            candidate = cast(_Candidate, examples[0].conversation)
            source = cast(Preference, candidate.source)
            if len(examples) < len(source.answers):  # the template has refused the other one
                continue
            try:
                fitted = self._fitted(source, examples, [row for (row,) in token_rows])
            except RowError as error:
                on_first_fault(candidate.where, error)
            else:
                yield examples[0], fitted

    def _fitted(
        self, source: Preference, examples: Sequence[RenderedExample], rows: Sequence[TokenizedRow]
    ) -> list[TokenizedAnswers]:
        start = self._prompt_length(source, rows)
        answers = [row.tokens[start : row.answer_end] for row in rows]
        if not start or not all(answers):
            raise RowError("the prompt or an answer has no tokens")
        numbers = list(range(len(rows)))
        fitted = []
        for members in [numbers] if self.paired else [[number] for number in numbers]:
            own = [answers[number] for number in members]
            longest = max(members, key=lambda number: len(answers[number]))
            limit = self._single_limit(own)
            prompt, cuts = self._cut_prompt(source, longest, examples[longest], rows[longest], start, limit)
            kept = self._cut_answers(own, len(prompt))
            cuts |= Cut.TARGET if kept != own else Cut.NOTHING
            labels = [source.desirable[number] for number in members]
            fitted.append(TokenizedAnswers(prompt, kept, rows[longest].answer_end, cuts, labels))
        return fitted

    def _prompt_length(self, source: Preference, rows: Sequence[TokenizedRow]) -> int:
        """A prompt's last token may merge with an answer's first, and then counts as the answer's."""
        common = common_length(rows[0].tokens, rows[-1].tokens)
        if source.text is not None:
            return min(common, len(self.single.plain.prompts([source.text])[0]))
        return min(common, *(row.trained[0] for row in rows))

    def _single_limit(self, answers: Sequence[list[int]]) -> int:
        """For the prompt and the longer answer. The other one may take up to a quarter of `max_pair_length` from it."""
        if self.max_pair_length is None:
            return self.settings.max_length
        shorter = min(*map(len, answers), self.max_pair_length // 4)
        return min(self.settings.max_length, self.max_pair_length - shorter)

    def _cut_prompt(
        self, source: Preference, number: int, example: RenderedExample, row: TokenizedRow, start: int, limit: int
    ) -> tuple[list[int], Cut]:
        """As supervised tuning cuts it for answer `number`, whose uncut tokens are `row`."""
        prompt = row.tokens[:start]
        if row.answer_end <= limit and (example.rendered or start <= self.settings.src_length):
            return prompt, Cut.NOTHING
        limited = self._with_limits(replace(self.settings, max_length=limit))
        if example.rendered is None:
            cut = limited.pair_row(prompt, row.tokens[start : row.answer_end - 1])
            return cut.tokens[: cut.prompt_length], cut.cuts & Cut.PROMPT
        ((_, (cut,)),) = limited.encode([limited.render(source.answered_with(source.answers[number][:1]))])
        merged_with_answers = row.trained[0] - start
        return cut.tokens[: max(cut.trained[0] - merged_with_answers, 1)], cut.cuts & (Cut.PROMPT | Cut.TURNS)

    def _cut_answers(self, answers: Sequence[list[int]], prompt_length: int) -> list[list[int]]:
        """Each to what `max_length` leaves, and then both in proportion to what `max_pair_length` does."""
        kept = [answer[: max(self.settings.max_length - prompt_length, 1)] for answer in answers]
        total = sum(map(len, kept))
        if self.max_pair_length is None or prompt_length + total <= self.max_pair_length:
            return kept
        room = max(self.max_pair_length - prompt_length, 2)
        chosen_room = min(max(room * len(kept[0]) // total, 1), room - 1)
        return [kept[0][:chosen_room], kept[1][: room - chosen_room]]


def has_equal_answers(fitted: Sequence[TokenizedAnswers]) -> bool:
    """Of one row. An answer that is cut before the two part ways counts as equal, though the other is longer."""
    answers = [answer for each in fitted for answer in each.answers]
    if len(answers) != 2:
        return False
    is_cut = any(Cut.TARGET in each.cuts for each in fitted)
    return common_length(*answers) == min(map(len, answers)) if is_cut else answers[0] == answers[1]


def _candidates(rows: Iterable[tuple[str, Conversation]]) -> Iterator[tuple[str, Conversation]]:
    for number, (where, row) in enumerate(rows):
        assert isinstance(row, Preference)
        for answer in [] if row.has_equal_answers else row.answers:
            yield where, _Candidate(**vars(row.answered_with(answer)), row_number=number, where=where, source=row)
