"""Conversations to token rows: what is trained, and what is cut to fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from enum import IntFlag
from typing import NamedTuple, TypeVar

from tokenizers import Encoding

from paddle_trainers.config.data import PLAIN_PROMPT, DataSettings
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.text.conversation import Conversation, last_answer
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.plain import PlainEncoder
from paddle_trainers.data.tokenizer.layout import Rendered
from paddle_trainers.data.tokenizer.messages import Chat, Message, is_trained
from paddle_trainers.data.tokenizer.sandbox import TemplateLimitError
from paddle_trainers.data.tokenizer.template import ChatTemplate
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.data.tokenizer.turn_ends import without_end
from paddle_trainers.errors import UserError

_BATCH_ROWS = 512
_BATCH_CHARACTERS = 500_000

Item = TypeVar("Item")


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
    prompt_text: str = ""
    """In a conversation, the generation prompt of the turns that are kept before its last answer."""
    prompt_head: int | None = None
    """In a conversation whose prompt is cut, how many tokens come before the cut."""

    @property
    def answer_end(self) -> int:
        return self.trained[-1]


class RenderedExample(NamedTuple):
    """A conversation as the text that will be tokenised: plain text, a prompt and a target, or a template's output."""

    conversation: Conversation
    messages: list[Message]  # with prompt_template applied; none for plain text
    rendered: Rendered | None
    answered: bool

    def chat(self, messages: list[Message]) -> Chat:
        """For the template: all of the turns, or those that are kept."""
        return Chat(messages, self.conversation.tools, self.conversation.variables, is_prompt=not self.answered)


class _EncodedBatch(NamedTuple):
    """The tokens of a batch's examples, sorted by kind and otherwise in the batch's order."""

    texts: Iterator[list[int]]
    chats: Iterator[Encoding]
    prompts: Iterator[list[int]]
    targets: Iterator[list[int]]


class NeedsTemplate(Exception):
    """A row has roles or several turns, so its whole data set has to go through a chat template."""


class ConversationTokenizer:
    """`render` a conversation, or `render_rows` a file's, then `encode` the stream of them.

    With `predict`, a conversation that does not end with an answer is a prompt, and nothing in it is trained.
    """

    def __init__(
        self, settings: DataSettings, tokenizer: TextTokenizer, template: ChatTemplate | None, *, predict: bool = False
    ) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.template = template
        self.plain = PlainEncoder(tokenizer)
        self._predict = predict

    def render(self, conversation: Conversation) -> RenderedExample:
        """All that can fail for one row, as RowError, happens here."""
        example = self._unrendered(conversation)
        if self.template is None or not example.messages:
            return example
        return example._replace(rendered=self.template.render(example.chat(example.messages)))

    def render_rows(
        self, rows: Iterable[tuple[str, Conversation]], on_bad: Callable[[str, RowError], None]
    ) -> Iterator[RenderedExample]:
        """As `render`, for conversations that come with their places."""
        if self.template is None:
            yield from (self._unrendered(conversation) for _, conversation in rows)
            return
        for batch in _batches(rows, lambda row: row[1].characters):
            examples = [self._unrendered(conversation) for _, conversation in batch]
            results = self.template.render_each([each.chat(each.messages) for each in examples if each.messages])
            for (where, _), example in zip(batch, examples, strict=True):
                try:
                    result = next(results) if example.messages else None
                except TemplateLimitError as error:
                    raise TemplateLimitError(f"{where}: {error}") from error
                if isinstance(result, RowError):
                    on_bad(where, result)
                else:
                    yield example._replace(rendered=result)

    def _unrendered(self, conversation: Conversation) -> RenderedExample:
        if conversation.text is not None:
            if self.settings.prompt_template != PLAIN_PROMPT:
                raise UserError("prompt_template is set, but the data is plain text and has no prompts. Remove it.")
            return RenderedExample(conversation, [], None, answered=True)
        messages = self._with_prompt_template(conversation.messages)
        answered = is_trained(messages[-1]) if self._predict else conversation.has_target
        if self.template is None and conversation.needs_template:
            raise NeedsTemplate
        return RenderedExample(conversation, messages, None, answered)

    def encode(self, examples: Iterable[RenderedExample]) -> Iterator[tuple[RenderedExample, list[TokenizedRow]]]:
        """Each example with its rows: one, or several for a long text."""
        # The tokenizer works on one batch, without the interpreter's lock, while Python reads the next.
        with ThreadPoolExecutor(1) as worker:
            previous: Iterable[tuple[RenderedExample, list[TokenizedRow]]] = ()
            for batch in _batches(examples, _characters):
                encoded = worker.submit(self._encode_batch, batch)
                yield from previous
                previous = self._rows(batch, encoded)
            yield from previous

    def for_generation(self, example: RenderedExample, row: TokenizedRow) -> Example:
        turns = example.conversation.messages
        answer = ""
        if example.answered and turns:
            last = last_answer(turns)
            answer = self._reference(turns[last]["content"], example.rendered)
            turns = turns[:last]
        prompts = [turn["content"] for turn in turns if turn["role"] == "user"]
        source = prompts[-1] if prompts else ""
        return Example(self._prompt_ids(row), source, answer, example.conversation.references)

    def _reference(self, content: str, rendered: Rendered | None) -> str:
        """What was trained of the last answer, as a generated text would be decoded: with its thought and its calls."""
        if self.template is None or rendered is None:
            return self.plain.without_eos(content)
        start, end = rendered.answers[-1]
        trained = without_end(rendered.text[start:end], self.template.end_token)
        if trained.strip() == content.strip():
            return content
        return self.tokenizer.decode(self.tokenizer.encode(trained, special_tokens=False)).strip()

    def _prompt_ids(self, row: TokenizedRow) -> list[int]:
        """The generation prompt's own tokens. In the row, its last one may have merged with the answer's first."""
        if not row.prompt_text:
            return row.tokens[: row.prompt_length]
        ids = self.tokenizer.encode(row.prompt_text, special_tokens=False)
        if row.prompt_head is None or len(ids) <= row.prompt_length:
            return ids
        return ids[: row.prompt_head] + ids[row.prompt_head - row.prompt_length :]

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

        def wrapped(turn: Message) -> Message:
            return {**turn, "content": template.replace(PLAIN_PROMPT, self.plain.without_bos(turn["content"]))}

        return [wrapped(turn) if turn["role"] == "user" else turn for turn in messages]

    def _encode_batch(self, batch: Sequence[RenderedExample]) -> _EncodedBatch:
        texts = [example.conversation.text for example in batch if example.conversation.text is not None]
        chats = [example.rendered.text for example in batch if example.rendered]
        pairs = [example for example in batch if example.messages and not example.rendered]
        prompts = [pair.messages[0]["content"] for pair in pairs]
        answered = [(pair.messages[0]["content"], pair.messages[1]["content"]) for pair in pairs if pair.answered]
        return _EncodedBatch(
            texts=iter(self.plain.texts(texts)),
            chats=iter(self.tokenizer.encode_with_offsets(chats)),
            prompts=iter(self.plain.prompts(prompts)),
            targets=iter(self.plain.targets(answered)),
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
        last = last_answer(messages) if example.answered else len(messages)
        round_starts = [index for index in range(last) if messages[index]["role"] == "user"]

        if row.answer_end > limit and len(round_starts) > 1:
            # If the template insists on the earlier turns, their tokens are cut below instead.
            with suppress(RowError):
                kept, rendered, encoding = self._drop_rounds(example, round_starts)
                last -= len(messages) - len(kept)
                messages = kept
                row = _mark_answers(rendered, encoding)
                cuts |= Cut.TURNS

        head = None
        room = self.prompt_room(row.answer_end - row.prompt_length)
        if row.answer_end > limit and row.prompt_length > room:
            user_words = next((turn["content"] for turn in messages[:last] if turn["role"] == "user"), "")
            head = _template_head(rendered, encoding, user_words, room)
            row = _without(row, head, row.prompt_length - room + head)
            cuts |= Cut.PROMPT

        if row.answer_end > limit:
            cuts |= Cut.TARGET
        elif len(row.tokens) > limit and last < len(messages) - 1:
            cuts |= Cut.TURNS
        trained = [min(edge, limit) for edge in row.trained]
        return TokenizedRow(row.tokens[:limit], trained, row.prompt_length, whole_length, cuts, rendered.prompt, head)

    def _drop_rounds(
        self, example: RenderedExample, round_starts: Sequence[int]
    ) -> tuple[list[Message], Rendered, Encoding]:
        """Drops as few of the oldest rounds as makes the last answer fit, and at most all but the last.

        Returns the turns that are kept, and their text and tokens.
        """
        system = [turn for turn in example.messages[: round_starts[0]] if turn["role"] == "system"]

        def render_from(start: int) -> tuple[list[Message], Rendered, Encoding]:
            assert self.template is not None
            kept = system + example.messages[start:]
            rendered = self.template.render(example.chat(kept))
            return kept, rendered, self.tokenizer.encode_with_offsets([rendered.text])[0]

        def fits(start: int) -> bool:
            _, rendered, encoding = render_from(start)
            return _mark_answers(rendered, encoding).answer_end <= self.settings.max_length

        return render_from(round_starts[1 + bisect_left(round_starts[1:-1], True, key=fits)])


def _batches(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += size(item)
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch


def _characters(example: RenderedExample) -> int:
    return len(example.rendered.text) if example.rendered else example.conversation.characters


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
    return TokenizedRow(encoding.ids, trained, trained[-2], whole_length=len(encoding), prompt_text=rendered.prompt)


def _template_head(rendered: Rendered, encoding: Encoding, user_words: str, room: int) -> int:
    """How many first tokens a cut prompt keeps: all before the words of the user, if those get half the room."""
    words_start = max(rendered.text.find(user_words.strip()[:200]), 0)
    head = _first_token_ending_after(encoding, words_start)
    return head if head <= room // 2 else min(1, room - 1)


def _without(row: TokenizedRow, start: int, end: int) -> TokenizedRow:
    """The row less the prompt's tokens from `start` to `end`."""
    edges = [edge if edge <= start else max(start, edge - (end - start)) for edge in row.trained]
    return TokenizedRow(row.tokens[:start] + row.tokens[end:], edges, edges[-2], row.whole_length)
