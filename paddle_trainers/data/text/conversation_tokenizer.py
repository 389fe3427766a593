"""Conversations to token rows: what is trained, and what is cut to fit."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntFlag
from typing import NamedTuple

from tokenizers import Encoding

from paddle_trainers.config.data import PLAIN_PROMPT, DataSettings
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.text.conversation import Conversation, last_answer
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.tokenizer.messages import Message, Tools, is_trained
from paddle_trainers.data.tokenizer.template import ChatTemplate, Rendered
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError

_STAND_IN_ANSWER = {"role": "assistant", "content": "A"}
_BATCH_ROWS = 512
_BATCH_CHARACTERS = 500_000


class Cut(IntFlag):
    """What a row has lost in order to fit."""

    NOTHING = 0
    PROMPT = 1
    TARGET = 2
    TURNS = 4


@dataclass
class TokenizedRow:
    tokens: list[int]
    trained: list[int]
    """The start and end of each run of trained tokens, one after another."""
    prompt_length: int
    whole_length: int
    """The length before any cut."""
    cuts: Cut = Cut.NOTHING

    @property
    def answer_end(self) -> int:
        return self.trained[-1]


class RenderedExample(NamedTuple):
    """A conversation as the text that will be tokenised: plain text, a prompt and a target, or a template's output."""

    conversation: Conversation
    messages: list[Message]  # with prompt_template applied; none for plain text
    rendered: Rendered | None
    answered: bool


class _EncodedBatch(NamedTuple):
    """The tokens of a batch's examples, sorted by kind and otherwise in the batch's order."""

    texts: Iterator[list[int]]
    chats: Iterator[Encoding]
    prompts: Iterator[list[int]]
    targets: Iterator[list[int]]


class NeedsTemplate(Exception):
    """A row has roles or several turns, so its whole data set has to go through a chat template."""


class ConversationTokenizer:
    """`render` each conversation, then `encode` the stream of them.

    With `predict`, a conversation that does not end with an answer is a prompt, and nothing in it is trained.
    """

    def __init__(
        self, settings: DataSettings, tokenizer: TextTokenizer, template: ChatTemplate | None, *, predict: bool = False
    ) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.template = template
        self._predict = predict

    def render(self, conversation: Conversation) -> RenderedExample:
        """All that can fail for one row, as RowError, happens here."""
        if conversation.text is not None:
            if self.settings.prompt_template != PLAIN_PROMPT:
                raise UserError("prompt_template is set, but the data is plain text and has no prompts. Remove it.")
            return RenderedExample(conversation, [], None, answered=True)
        messages = self._with_prompt_template(conversation.messages)
        answered = is_trained(messages[-1]) if self._predict else conversation.has_target
        if self.template is None:
            if conversation.needs_template:
                raise NeedsTemplate
            return RenderedExample(conversation, messages, None, answered)
        if not answered:
            messages = [*messages, _STAND_IN_ANSWER]
        return RenderedExample(conversation, messages, self.template.render(messages, conversation.tools), answered)

    def encode(self, examples: Iterable[RenderedExample]) -> Iterator[tuple[RenderedExample, list[TokenizedRow]]]:
        """Each example with its rows: one, or several for a long text."""
        # The tokenizer works on one batch, without the interpreter's lock, while Python reads the next.
        with ThreadPoolExecutor(1) as worker:
            previous: Iterable[tuple[RenderedExample, list[TokenizedRow]]] = ()
            for batch in _batches(examples):
                encoded = worker.submit(self._encode_batch, batch)
                yield from previous
                previous = self._rows(batch, encoded)
            yield from previous

    def for_generation(self, example: RenderedExample, row: TokenizedRow) -> Example:
        turns = example.conversation.messages
        answer = ""
        if example.answered and turns:
            last = last_answer(turns)
            answer = turns[last]["content"]
            if example.rendered and "tool_calls" in turns[last]:
                start, end = example.rendered.answers[-1]
                answer_ids = self.tokenizer.encode(example.rendered.text[start:end], special_tokens=False)
                answer = self.tokenizer.decode(answer_ids)
            turns = turns[:last]
        prompts = [turn["content"] for turn in turns if turn["role"] == "user"]
        source = prompts[-1] if prompts else ""
        return Example(row.tokens[: row.prompt_length], source, answer, example.conversation.references)

    def prompt_room(self, answer_length: int) -> int:
        """`src_length`; or, where that default is too large, what the answer leaves, and at least half of a row."""
        settings = self.settings
        if settings.src_length < settings.max_length:
            return settings.src_length
        return max(settings.max_length // 2, settings.max_length - answer_length)

    def pair_row(self, prompt: list[int], target: list[int]) -> TokenizedRow:
        """The prompt, the target and EOS. A long prompt loses its start but keeps its BOS; a target loses its end."""
        target = [*target, self.tokenizer.eos_id]
        whole_length = len(prompt) + len(target)
        cuts = Cut.NOTHING
        room = self.prompt_room(len(target))
        if len(prompt) > room:
            leading = min(len(self.tokenizer.leading_ids), room - 1)
            prompt = prompt[:leading] + prompt[leading - room :]
            cuts |= Cut.PROMPT
        tokens = (prompt + target)[: self.settings.max_length]
        if len(tokens) < len(prompt) + len(target):
            cuts |= Cut.TARGET
        return TokenizedRow(tokens, [len(prompt), len(tokens)], len(prompt), whole_length, cuts)

    def _with_prompt_template(self, messages: list[Message]) -> list[Message]:
        template = self.settings.prompt_template
        if template == PLAIN_PROMPT:
            return messages
        return [
            {**turn, "content": template.replace(PLAIN_PROMPT, turn["content"])} if turn["role"] == "user" else turn
            for turn in messages
        ]

    def _encode_batch(self, batch: Sequence[RenderedExample]) -> _EncodedBatch:
        texts = [example.conversation.text for example in batch if example.conversation.text is not None]
        chats = [example.rendered.text for example in batch if example.rendered]
        pairs = [example for example in batch if example.messages and not example.rendered]
        prompts = [pair.messages[0]["content"] for pair in pairs]
        targets = [pair.messages[1]["content"] for pair in pairs if pair.answered]
        return _EncodedBatch(
            texts=iter(self.tokenizer.encode_many(texts)),
            chats=iter(self.tokenizer.encode_with_offsets(chats)),
            prompts=iter(self.tokenizer.encode_many(prompts)),
            targets=iter(self.tokenizer.encode_many(targets, special_tokens=False)),
        )

    def _rows(
        self, batch: list[RenderedExample], pending: Future[_EncodedBatch]
    ) -> Iterator[tuple[RenderedExample, list[TokenizedRow]]]:
        encoded = pending.result()
        for example in batch:
            if not example.messages:
                yield example, self._windows(next(encoded.texts))
                continue
            if example.rendered:
                row = self._chat_row(example, example.rendered, next(encoded.chats))
            else:
                target = next(encoded.targets) if example.answered else []
                row = self.pair_row(next(encoded.prompts), target)
            if not example.answered:
                # The last token of a row is never an input, so this makes the input the whole prompt.
                row.tokens = [*row.tokens[: row.prompt_length], self.tokenizer.eos_id]
                row.trained = []
            elif self.settings.autoregressive:
                row.trained = [1, len(row.tokens)]
            yield example, [row]

    def _windows(self, tokens: list[int]) -> list[TokenizedRow]:
        """A text and its EOS in rows that overlap by one token, so that each token but the first is predicted once."""
        if tokens[-1:] != [self.tokenizer.eos_id]:
            tokens.append(self.tokenizer.eos_id)
        size = self.settings.max_length
        windows = [tokens[start : start + size] for start in range(0, len(tokens) - 1, size - 1)]
        return [TokenizedRow(window, [1, len(window)], 1, len(window)) for window in windows]

    def _chat_row(self, example: RenderedExample, rendered: Rendered, encoding: Encoding) -> TokenizedRow:
        """A conversation that is too long loses its oldest rounds, then part of its prompt, then its answer's end."""
        row = _mark_answers(rendered, encoding)
        limit = self.settings.max_length
        if len(row.tokens) <= limit:
            return row
        whole_length = row.whole_length
        cuts = Cut.NOTHING
        messages = example.messages
        last = last_answer(messages)
        round_starts = [index for index in range(last) if messages[index]["role"] == "user"]
        first_kept = round_starts[0] if round_starts else None

        if row.answer_end > limit and len(round_starts) > 1:
            try:
                first_kept, rendered, encoding = self._drop_rounds(messages, example.conversation.tools, round_starts)
                row = _mark_answers(rendered, encoding)
                cuts |= Cut.TURNS
            except RowError:
                pass  # The template insists on the earlier turns, so their tokens are cut below instead.

        room = self.prompt_room(row.answer_end - row.prompt_length)
        if row.answer_end > limit and row.prompt_length > room:
            user_words = "" if first_kept is None else messages[first_kept]["content"]
            head = _template_head(rendered, encoding, user_words, room)
            row = _without(row, head, row.prompt_length - room + head)
            cuts |= Cut.PROMPT

        if row.answer_end > limit:
            cuts |= Cut.TARGET
        elif len(row.tokens) > limit and last < len(messages) - 1:
            cuts |= Cut.TURNS
        trained = [min(edge, limit) for edge in row.trained]
        return TokenizedRow(row.tokens[:limit], trained, row.prompt_length, whole_length, cuts)

    def _drop_rounds(
        self, messages: list[Message], tools: Tools, round_starts: Sequence[int]
    ) -> tuple[int, Rendered, Encoding]:
        """Drops as few of the oldest rounds as makes the last answer fit, and at most all but the last.

        Returns the index of the first turn that is kept after the system turns, and the shorter text and tokens.
        """
        system = [turn for turn in messages[: round_starts[0]] if turn["role"] == "system"]

        def render_from(start: int) -> tuple[Rendered, Encoding]:
            assert self.template is not None
            rendered = self.template.render(system + messages[start:], tools)
            return rendered, self.tokenizer.encode_with_offsets([rendered.text])[0]

        def fits(start: int) -> bool:
            return _mark_answers(*render_from(start)).answer_end <= self.settings.max_length

        first_kept = round_starts[1 + bisect_left(round_starts[1:-1], True, key=fits)]
        rendered, encoding = render_from(first_kept)
        return first_kept, rendered, encoding


def _batches(examples: Iterable[RenderedExample]) -> Iterator[list[RenderedExample]]:
    batch = []
    characters = 0
    for example in examples:
        batch.append(example)
        text = example.rendered.text if example.rendered else example.conversation.text
        characters += len(text) if text else sum(len(turn["content"]) for turn in example.messages)
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch


def _first_token_ending_after(encoding: Encoding, character: int) -> int:
    return bisect_left(range(len(encoding)), character + 1, key=lambda index: encoding.token_to_chars(index)[1])


def _first_token_starting_from(encoding: Encoding, character: int) -> int:
    return bisect_left(range(len(encoding)), character, key=lambda index: encoding.token_to_chars(index)[0])


def _mark_answers(rendered: Rendered, encoding: Encoding) -> TokenizedRow:
    """A token is trained if any of its characters belongs to an answer."""
    trained = []
    for start, end in rendered.answers:
        trained.append(_first_token_ending_after(encoding, start))
        trained.append(_first_token_starting_from(encoding, end))
    return TokenizedRow(encoding.ids, trained, prompt_length=trained[-2], whole_length=len(encoding))


def _template_head(rendered: Rendered, encoding: Encoding, user_words: str, room: int) -> int:
    """How many first tokens a cut prompt keeps: all before the words of the user, if those get half the room."""
    words_start = max(rendered.text.find(user_words.strip()[:200]), 0)
    head = _first_token_ending_after(encoding, words_start)
    return head if head <= room // 2 else min(1, room - 1)


def _without(row: TokenizedRow, start: int, end: int) -> TokenizedRow:
    """The row less the prompt's tokens from `start` to `end`."""
    edges = [edge if edge <= start else max(start, edge - (end - start)) for edge in row.trained]
    return TokenizedRow(row.tokens[:start] + row.tokens[end:], edges, edges[-2], row.whole_length)
