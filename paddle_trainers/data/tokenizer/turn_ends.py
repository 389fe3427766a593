"""The token with which a template ends an answer, as trial conversations show it."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.tokenizer.messages import Chat, Message
from paddle_trainers.data.tokenizer.thoughts import CLOSE, OPEN
from paddle_trainers.data.tokenizer.writer import MARK, MARKED_ANSWER, ChatWriter
from paddle_trainers.errors import UserError

USER_TURN = {"role": "user", "content": "Hello"}
_SYSTEM_TURN = {"role": "system", "content": "Help"}
_RESULT_TURN = {"role": "tool", "content": "Done"}
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
TRIAL_FUNCTION = {"name": "f", "description": "Test", "parameters": _NO_PARAMETERS}
TRIAL_TOOL = {"type": "function", "function": TRIAL_FUNCTION}


class SpecialTokens(NamedTuple):
    """What a template needs of a tokenizer."""

    by_role: Mapping[str, str]
    added: Sequence[str]
    stops: Sequence[str]  # at which the model's config ends generation

    @property
    def eos(self) -> str:
        if "eos_token" not in self.by_role:
            raise UserError("The tokenizer has no eos_token. Name one of its tokens as such in tokenizer_config.json.")
        return self.by_role["eos_token"]


class TurnEnds:
    """An answer ends with the first added token that the template writes after it. If it writes none, we add one.

    `before` is the template's text between the two. `added_to` is the answers that we end: "none", "last" or "all".
    `after_calls` is the token that we add where an answer ends with tool calls.
    """

    def __init__(self, writer: ChatWriter, tokens: SpecialTokens) -> None:
        self.added_token = _longest_of(tokens.added)
        trial, text = working_trial(writer)
        before_answer, _, after_answer = text.partition(MARK)
        bos = tokens.by_role.get("bos_token", "")
        opens_only_the_text = before_answer.startswith(bos) and before_answer.count(bos) == 1  # and not every turn
        self._written_bos = bos if opens_only_the_text else ""
        self._turn_tokens = tuple(set(self.added_token.findall(before_answer)) - {self._written_bos, OPEN, CLOSE})
        self._answer_heading = before_answer.partition(USER_TURN["content"])[2].strip()
        self.before = ""

        found = self.added_token.search(after_answer)
        if found:
            self.token = found[0]
            self.before = after_answer[: found.start()]
            self.added_to = "none"
            self.after_calls = ""
        else:
            between_turns = self._stop_before(USER_TURN, writer, trial, tokens)
            self.token = between_turns or tokens.eos
            self.added_to = "last" if between_turns else "all"
            self.after_calls = self._stop_before(_RESULT_TURN, writer, trial, tokens) or self.token

    def _stop_before(self, turn: Message, writer: ChatWriter, trial: Chat, tokens: SpecialTokens) -> str | None:
        """Some templates end an answer only when another turn follows it."""
        try:
            text = writer.write(trial.with_messages([*trial.messages, turn]))
        except RowError:
            return None
        found = self.added_token.match(text.partition(MARK)[2])
        return found[0] if found and found[0] in (tokens.eos, *tokens.stops) else None

    def once(self, chat: Chat) -> Chat:
        """The conversation with which the text gets one end to each answer, and no second BOS."""
        last = len(chat.messages) - 1
        messages = [self._once(turn, index, last) for index, turn in enumerate(chat.messages)]
        return chat if messages == chat.messages else chat.with_messages(messages)

    def is_added(self, index: int, last: int) -> bool:
        """Whether we end the answer at `index`, where `last` is that of the last turn."""
        return self.added_to == "all" or (self.added_to == "last" and index == last)

    def is_templated(self, content: str) -> bool:
        """Whether a prompt starts or ends as if it had been through the template already."""
        text = without_start(content, self._written_bos).strip()
        has_heading = any(map(str.isalpha, self._answer_heading)) and text.endswith(self._answer_heading)
        return has_heading or text.startswith(self._turn_tokens)

    def _once(self, message: Message, index: int, last: int) -> Message:
        content = message["content"]
        if message["role"] == "assistant":
            content = without_end(content, self.token)
            if self.is_added(index, last) and "tool_calls" not in message:  # Layout ends those after their calls
                content += self.token
        elif index < 2:
            content = without_start(content, self._written_bos)
        return message if content == message["content"] else {**message, "content": content}


def without_start(text: str, token: str) -> str:
    """The text less that token, if nothing but white space comes before it."""
    stripped = text.lstrip()
    return stripped.removeprefix(token) if token and stripped.startswith(token) else text


def without_end(text: str, token: str) -> str:
    """The text less that token, if nothing but white space follows it."""
    stripped = text.rstrip()
    return stripped.removesuffix(token) if stripped.endswith(token) else text


def working_trial(writer: ChatWriter) -> tuple[Chat, str]:
    """A short conversation that the template writes, and its text. Some insist on a system turn, or on tools."""
    exchange = [USER_TURN, MARKED_ANSWER]
    problems = []
    for trial in (Chat(exchange), Chat([_SYSTEM_TURN, *exchange]), Chat(exchange, [TRIAL_TOOL])):
        try:
            text = writer.write(trial)
        except RowError as error:
            problems.append(f"does not work: {error}")
            continue
        if MARK in text:
            return trial, text
        problems.append("does not write the assistant's turns")
    raise UserError(f"The chat template {problems[0]}. Correct it, or set chat_template.")


def _longest_of(tokens: Sequence[str]) -> re.Pattern[str]:
    """Matches the longest of them; nothing, if there are none."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
