"""Conversations to token rows: what is trained, and what is cut to fit."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle_trainers.config.data import PLAIN_PROMPT, DataSettings
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.shapes import Conversation
from paddle_trainers.data.text.turns import Message, is_trained
from paddle_trainers.data.tokenizer.template import ChatTemplate, Rendered
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError

_STAND_IN_ANSWER = {"role": "assistant", "content": "A"}
_BATCH_ROWS, _BATCH_CHARACTERS = 512, 500_000


@dataclass
class TokenRow:
    tokens: list[int]
    trained: list[int]
    """The start and end of each run of trained tokens, one after another."""
    prompt_length: int
    whole_length: int
    """The length before any cut."""
    cuts: tuple[str, ...] = ()


class RenderedExample(NamedTuple):
    """A conversation as the text that will be tokenised."""

    conversation: Conversation
    messages: list[Message]
    rendered: Rendered | None
    answered: bool


class NeedsTemplate(Exception):
    """A row has roles or several turns, so its whole data set has to go through a chat template."""


class ConversationTokenizer:
    """With `predict`, a conversation that does not end with an answer is a prompt, and nothing in it is trained."""

    def __init__(
        self, settings: DataSettings, codec: TextTokenizer, template: ChatTemplate | None, *, predict: bool = False
    ) -> None:
        self.settings, self.codec, self.template, self._predict = settings, codec, template, predict

    def draft(self, conversation: Conversation) -> RenderedExample:
        """All that can fail for one row, as RowError, happens here."""
        messages, wrapper = conversation.messages, self.settings.prompt_template
        if conversation.text is not None:
            if wrapper != PLAIN_PROMPT:
                raise UserError("prompt_template is set, but the data is plain text and has no prompts. Remove it.")
            return RenderedExample(conversation, [], None, True)
        if wrapper != PLAIN_PROMPT:
            messages = [
                {**turn, "content": wrapper.replace(PLAIN_PROMPT, turn["content"])} if turn["role"] == "user" else turn
                for turn in messages
            ]
        answered = is_trained(messages[-1]) if self._predict else conversation.has_target
        if self.template is None:
            if conversation.needs_template:
                raise NeedsTemplate
            return RenderedExample(conversation, messages, None, answered)
        messages = messages if answered else [*messages, _STAND_IN_ANSWER]
        return RenderedExample(conversation, messages, self.template.render(messages, conversation.tools), answered)

    def encode(self, drafts: Iterator[RenderedExample]) -> Iterator[tuple[RenderedExample, list[TokenRow]]]:
        """Each draft with its rows: one, or several for a long text."""
        # The tokenizer works on one batch, without the interpreter's lock, while Python reads the next.
        with ThreadPoolExecutor(1) as worker:
            pending: Iterator[tuple[RenderedExample, list[TokenRow]]] = iter(())
            for batch in _batches(drafts):
                tokenized = worker.submit(self._tokenize, batch)
                yield from pending
                pending = self._rows(batch, tokenized)
            yield from pending

    def example(self, draft: RenderedExample, row: TokenRow) -> Example:
        conversation = draft.conversation
        turns, answer = conversation.messages, ""
        if draft.answered and turns:
            last = max(index for index, turn in enumerate(turns) if is_trained(turn))
            answer = turns[last]["content"]
            if draft.rendered and "tool_calls" in turns[last]:
                start, end = draft.rendered.answers[-1]
                answer = self.codec.decode(self.codec.encode(draft.rendered.text[start:end], special_tokens=False))
            turns = turns[:last]
        source = next((turn["content"] for turn in reversed(turns) if turn["role"] == "user"), "")
        return Example(row.tokens[: row.prompt_length], source, answer, conversation.references)

    def _tokenize(self, batch: Sequence[RenderedExample]) -> list[list[Any]]:
        """The batch's plain texts, rendered conversations, prompts and targets."""
        pairs = [draft for draft in batch if draft.messages and not draft.rendered]
        return [
            self.codec.encode_many([draft.conversation.text for draft in batch if draft.conversation.text is not None]),
            self.codec.encode_with_offsets([draft.rendered.text for draft in batch if draft.rendered]),
            self.codec.encode_many([draft.messages[0]["content"] for draft in pairs]),
            self.codec.encode_many([draft.messages[1]["content"] for draft in pairs if draft.answered], False),
        ]

    def _rows(
        self, batch: list[RenderedExample], tokenized: Future[list[list[Any]]]
    ) -> Iterator[tuple[RenderedExample, list[TokenRow]]]:
        texts, chats, prompts, targets = map(iter, tokenized.result())
        for draft in batch:
            if not draft.messages:
                yield draft, self._windows(next(texts))
                continue
            if draft.rendered:
                row = self._chat_row(draft, draft.rendered, next(chats))
            else:
                row = self._pair_row(next(prompts), next(targets) if draft.answered else [])
            if not draft.answered:
                # The last token of a row is never an input, so this makes the input the whole prompt.
                row.tokens, row.trained = [*row.tokens[: row.prompt_length], self.codec.eos_id], []
            elif self.settings.autoregressive:
                row.trained = [1, len(row.tokens)]
            yield draft, [row]

    def _windows(self, tokens: list[int]) -> list[TokenRow]:
        """A text and its EOS in rows that overlap by one token, so that each token but the first is predicted once."""
        if tokens[-1:] != [self.codec.eos_id]:
            tokens.append(self.codec.eos_id)
        size = self.settings.max_length
        windows = [tokens[start : start + size] for start in range(0, len(tokens) - 1, size - 1)]
        return [TokenRow(window, [1, len(window)], 1, len(window)) for window in windows]

    def _prompt_room(self, answer_length: int) -> int:
        """`src_length`; or, where that default is too large, what the answer leaves, and at least half of a row."""
        settings = self.settings
        if settings.src_length < settings.max_length:
            return settings.src_length
        return max(settings.max_length // 2, settings.max_length - answer_length)

    def _pair_row(self, prompt: list[int], target: list[int]) -> TokenRow:
        target.append(self.codec.eos_id)
        whole_length, cuts = len(prompt) + len(target), list[str]()
        room = self._prompt_room(len(target))
        if len(prompt) > room:
            kept = min(len(self.codec.leading_ids), room - 1)
            prompt = prompt[:kept] + prompt[kept - room :]
            cuts.append("prompt")
        tokens = (prompt + target)[: self.settings.max_length]
        if len(tokens) < len(prompt) + len(target):
            cuts.append("target")
        return TokenRow(tokens, [len(prompt), len(tokens)], len(prompt), whole_length, tuple(cuts))

    def _chat_row(self, draft: RenderedExample, rendered: Rendered, encoding: Any) -> TokenRow:
        row = _marked(rendered, encoding)
        limit = self.settings.max_length
        if len(row.tokens) <= limit:
            return row
        whole_length, cuts, messages = row.whole_length, list[str](), draft.messages
        last = max(index for index, turn in enumerate(messages) if is_trained(turn))
        starts = [index for index in range(last) if messages[index]["role"] == "user"]
        system = [turn for turn in messages[: starts[0] if starts else 0] if turn["role"] == "system"]

        def from_round(start: int) -> tuple[Rendered, Any]:
            assert self.template is not None
            shorter = self.template.render(system + messages[start:], draft.conversation.tools)
            return shorter, self.codec.encode_with_offsets([shorter.text])[0]

        if row.trained[-1] > limit and len(starts) > 1:
            try:
                fits = bisect_left(starts[1:-1], True, key=lambda at: _marked(*from_round(at)).trained[-1] <= limit)
                rendered, encoding = from_round(starts[1 + fits])
                row, starts = _marked(rendered, encoding), starts[1 + fits :]
                cuts.append("turns")
            except RowError:
                pass  # The template insists on the earlier turns, so their tokens are cut below instead.
        room = self._prompt_room(row.trained[-1] - row.prompt_length)
        if row.trained[-1] > limit and row.prompt_length > room:
            # Keep what the template writes before the user's words, if that leaves them half of the room.
            words = rendered.text.find(messages[starts[0]]["content"].strip()[:200]) if starts else 0
            kept = _first_token_after(encoding, max(words, 0))
            kept = kept if kept <= room // 2 else min(1, room - 1)
            row = _without(row, kept, row.prompt_length - room + kept)
            cuts.append("prompt")
        if row.trained[-1] > limit:
            cuts.append("target")
        elif len(row.tokens) > limit and last < len(messages) - 1 and "turns" not in cuts:
            cuts.append("turns")
        trained = [min(edge, limit) for edge in row.trained]
        return TokenRow(row.tokens[:limit], trained, row.prompt_length, whole_length, tuple(cuts))


def _batches(drafts: Iterator[RenderedExample]) -> Iterator[list[RenderedExample]]:
    batch, characters = [], 0
    for draft in drafts:
        batch.append(draft)
        text = draft.rendered.text if draft.rendered else draft.conversation.text
        characters += len(text) if text else sum(len(turn["content"]) for turn in draft.messages)
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _first_token_after(encoding: Any, character: int, edge: int = 1) -> int:
    """The first token whose end (edge 1) or start (edge 0) lies beyond `character`."""
    return bisect_left(range(len(encoding)), character + 1, key=lambda index: encoding.token_to_chars(index)[edge])


def _marked(rendered: Rendered, encoding: Any) -> TokenRow:
    """A token is trained if any of its characters belongs to an answer."""
    trained = []
    for start, end in rendered.answers:
        trained += [_first_token_after(encoding, start), _first_token_after(encoding, end - 1, edge=0)]
    return TokenRow(encoding.ids, trained, trained[-2], len(encoding))


def _without(row: TokenRow, start: int, end: int) -> TokenRow:
    """The row less the prompt's tokens from `start` to `end`."""
    edges = [edge if edge <= start else max(start, edge - (end - start)) for edge in row.trained]
    return TokenRow(row.tokens[:start] + row.tokens[end:], edges, edges[-2], row.whole_length)
