"""Finds an assistant's turn in the text of its conversation."""

from os.path import commonprefix
from typing import NamedTuple

from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.tokenizer.messages import Chat
from paddle_trainers.data.tokenizer.thoughts import OPEN, opens_thought
from paddle_trainers.data.tokenizer.turn_ends import TurnEnds, working_trial
from paddle_trainers.data.tokenizer.writer import MARK, MARKED_ANSWER, ChatWriter

_CALL_MARK = MARK.swapcase()  # since the words beside a call may be MARK


class Answer(NamedTuple):
    start: int
    end: int  # after its end token
    prompt: str | None
    """What the template has a model continue in order to write it. None if it has no generation prompt."""


class AnswerFinder:
    """An answer starts where its generation prompt ends.

    Templates reword earlier turns, so the text may not start with that prompt. The answer is then what changes when a
    mark takes its place.
    """

    def __init__(self, writer: ChatWriter, ends: TurnEnds) -> None:
        self._writer = writer
        self._ends = ends
        self.has_generation_prompt = "add_generation_prompt" in writer.template.variables or _needs_none(writer)

    def find(self, text: str, chat: Chat, index: int) -> Answer:
        message = chat.messages[index]
        prompt = self._prompt(chat, index)
        start = len(prompt) if prompt is not None and text.startswith(prompt) else None
        if "tool_calls" in message:
            if start is None:
                start = self._start_of_calls(text, chat, index)
            end = self.end_of_calls(chat, index)
            is_ended_by_next_turn = self._ends.added_to == "last" and index < len(chat.messages) - 1
            return Answer(start, self.after_end_token(text, end) if is_ended_by_next_turn else end, prompt)

        if start is not None and text.startswith(message["content"] + self._ends.before + self._ends.token, start):
            content_end = start + len(message["content"])  # The usual case, which needs no mark.
        else:
            marked = [*chat.messages[:index], MARKED_ANSWER, *chat.messages[index + 1 :]]
            before, found, after = self._writer.write(chat.with_messages(marked)).partition(MARK)
            if not found:
                return Answer(0, 0, prompt)
            if start is None:
                start = _where_it_differs(text, before)
            content_end = len(text) - shared_suffix_length(text[start:], after)
        if self._ends.is_added(index, len(chat.messages) - 1):
            return Answer(start, content_end, prompt)
        return Answer(start, self.after_end_token(text, content_end), prompt)

    def after_end_token(self, text: str, content_end: int) -> int:
        """Any added token will do: some templates end the last answer with another one than the rest."""
        if not text.startswith(self._ends.before, content_end):
            return content_end
        token = self._ends.added_token.match(text, content_end + len(self._ends.before))
        return token.end() if token else content_end

    def _prompt(self, chat: Chat, index: int) -> str | None:
        if not self.has_generation_prompt:
            return None
        try:
            return self._writer.write(chat.with_messages(chat.messages[:index]), as_prompt=True)
        except RowError:
            return None

    def _start_of_calls(self, text: str, chat: Chat, index: int) -> int:
        """The mark takes the place of the rest of the round, since a template may want a user's turn after it."""
        messages = chat.messages
        later_users = (number for number in range(index, len(messages)) if messages[number]["role"] == "user")
        next_round = next(later_users, len(messages))
        marked = chat.with_messages([*messages[:index], MARKED_ANSWER, *messages[next_round:]])
        return _where_it_differs(text, self._writer.write(marked).partition(MARK)[0])

    def end_of_calls(self, chat: Chat, index: int) -> int:
        """What follows the last call's name belongs to its turn if it also does when the conversation stops there."""
        message = chat.messages[index]
        *earlier, last = message["tool_calls"]
        last = {**last, "function": {**last["function"], "name": last["function"]["name"] + _CALL_MARK}}
        up_to_calls = [*chat.messages[:index], {**message, "tool_calls": [*earlier, last]}]
        whole = self._writer.write(chat.with_messages(up_to_calls + chat.messages[index + 1 :]))
        before, _, after = whole.partition(_CALL_MARK)
        alone = self._writer.write(chat.with_messages(up_to_calls)).partition(_CALL_MARK)[2]
        closing = alone[: shared_prefix_length(after, alone)].replace(_CALL_MARK, "")
        if self._ends.added_to != "none":  # so the closing has no end token
            return len(before) + len(closing.rstrip() if self._ends.added_to == "all" else closing)

        tokens = list(self._ends.added_token.finditer(closing))
        own_ends = [token for token in tokens if token[0] == self._ends.token]
        if own_ends or tokens:
            return len(before) + (own_ends or tokens)[-1].end()
        return len(before) + len(closing)


def _needs_none(writer: ChatWriter) -> bool:
    """Whether an answer follows the user's turn with no heading, so that the turn is a generation prompt as it is."""
    trial, text = working_trial(writer)
    try:
        prompt = writer.write(trial.with_messages(trial.messages[:-1]))
    except RowError:
        return False
    return text.partition(MARK)[0].rstrip(" ") == prompt.rstrip(" ")


def _where_it_differs(text: str, before_mark: str) -> int:
    """A template may give the mark an empty thought, whose opening tag the answer's own thought then shares."""
    shared = text[: shared_prefix_length(text, before_mark)]
    if opens_thought(shared) and not opens_thought(before_mark):
        return shared.rindex(OPEN)
    return len(shared)


def shared_prefix_length(text: str, other: str) -> int:
    if text.startswith(other):  # The usual case, and far quicker.
        return len(other)
    return len(commonprefix([text, other]))


def shared_suffix_length(text: str, other: str) -> int:
    if text.endswith(other):
        return len(other)
    return len(commonprefix([text[::-1], other[::-1]]))
