"""Lays out a conversation with a chat template: its text and its answers for training, its prompt for generation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.tokenizer import thoughts
from paddle_trainers.data.tokenizer.adaptations import Adaptation, candidates
from paddle_trainers.data.tokenizer.answers import Answer, AnswerFinder
from paddle_trainers.data.tokenizer.environment import JinjaTemplate
from paddle_trainers.data.tokenizer.messages import Chat, Message, is_trained
from paddle_trainers.data.tokenizer.turn_ends import SpecialTokens, TurnEnds
from paddle_trainers.data.tokenizer.writer import MARK, MARKED_ANSWER, ChatWriter, holds, turn_left_out

Result = TypeVar("Result")

# Each follows "in 3 rows, " in a notice.
_THOUGHT_RESTORED = "the chat template drops the last answer's thought, so it is trained between <think> tags"
_EARLIER_THOUGHT_LOST = (
    "the chat template drops the thought of an earlier answer, so that is not trained. To train it, add a row that "
    "ends with that answer"
)
_LAST_THOUGHT_LOST = "the chat template drops the last answer's thought and has the model skip it, so it is not trained"
_PROMPT_DIFFERS = (
    "the chat template writes the last answer after another text than its generation prompt, so training and "
    "generation differ. Check chat_template_kwargs, and whether the answers should have thoughts"
)
_ALREADY_TEMPLATED = (
    "a prompt already has the chat template's own text, and is put through the template again. To take prompts and "
    "targets as they are, set chat_template none"
)


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """The characters of each trained turn, its end token included."""
    prompt: str = ""
    """What a model continues in order to write the last of them."""
    adaptations: tuple[str, ...] = ()
    """How the conversation was changed so that the template writes all of it."""
    remarks: tuple[str, ...] = ()
    """What else the user should know of it."""

    @property
    def follows_prompt(self) -> bool:
        return self.text.startswith(self.prompt)

    def remarked(self, remark: str) -> "Rendered":
        return self._replace(remarks=(*self.remarks, remark))


class Layout:
    """A conversation is given to the template as it is, and adapted only as far as that one needs it."""

    def __init__(self, source: str, tokens: SpecialTokens, date: str | None) -> None:
        self._writer = ChatWriter(JinjaTemplate(source, date), tokens.by_role)
        self.ends = TurnEnds(self._writer, tokens)
        self._finder = AnswerFinder(self._writer, self.ends)
        self._certain: set[Adaptation] = set()
        if "tools" not in self._writer.template.variables:
            self._certain.add(Adaptation.TOOLS)
        if "tool_calls" not in source:
            self._certain.add(Adaptation.CALLS)

    def render(self, chat: Chat) -> Rendered:
        """The conversation has a trained turn, or is a prompt. In a prompt, the end token stands in for an answer."""
        if chat.is_prompt:
            prompt, adaptations = self._least_adapted(chat, self._prompt)
            text = prompt + self.ends.token
            return Rendered(text, [(len(prompt), len(text))], prompt, tuple(adaptations), self._remarks(chat))
        rendered, adaptations = self._least_adapted(chat, self._lay_out)
        prompt = rendered.prompt
        if adaptations:  # The turns before the answer may need fewer, and generation gives them no more than that.
            last = max(index for index, message in enumerate(chat.messages) if is_trained(message))
            with suppress(RowError):
                prompt, _ = self._least_adapted(chat.with_messages(chat.messages[:last]), self._prompt)
        if self.ends.added_to != "none":
            adaptations.append(f"answers are ended with {self.ends.token}")
        remarks = rendered.remarks + self._remarks(chat)
        return Rendered(rendered.text, rendered.answers, prompt, tuple(adaptations), remarks)

    def _least_adapted(self, chat: Chat, lay_out: Callable[[Chat], Result]) -> tuple[Result, list[str]]:
        for adapted, adaptations in candidates(chat, self._certain):
            try:
                return lay_out(self.ends.once(adapted)), [each.value for each in adaptations]
            except RowError as error:
                problem = error
        raise problem

    def _remarks(self, chat: Chat) -> tuple[str, ...]:
        unread = [name for name in chat.variables if name not in self._writer.template.variables]
        remarks = [f"chat_template_kwargs has {name[:60]!r}, which the template does not read" for name in unread]
        if any(turn["role"] == "user" and self.ends.is_templated(turn["content"]) for turn in chat.messages):
            remarks.append(_ALREADY_TEMPLATED)
        return tuple(remarks)

    def _prompt(self, chat: Chat) -> str:
        return _inserted(self._written_prompt(chat), self.ends.after_calls, self._unended_calls(chat))

    def _written_prompt(self, chat: Chat) -> str:
        """A template with no generation prompt may still put a heading before an answer, as training shows it."""
        if not self._finder.has_generation_prompt:
            with suppress(RowError):
                answered = chat.with_messages([*chat.messages, MARKED_ANSWER])
                return self._writer.write_whole(answered).partition(MARK)[0]
        return self._writer.write_whole(chat, as_prompt=True)

    def _lay_out(self, chat: Chat) -> Rendered:
        text = self._writer.write_whole(chat)
        *earlier, last = [index for index, message in enumerate(chat.messages) if is_trained(message)]
        spans = []
        remarks = []
        for index in earlier:
            answer = self._find_whole(text, chat, index)
            spans.append((answer.start, answer.end))
            if self._loses_thought(text, answer, chat.messages[index]):
                remarks = [_EARLIER_THOUGHT_LOST]
        history = text[: spans[-1][1]] if spans else ""
        answer = self._find_whole(text, chat, last)
        ending = self._last_answer(text, answer, history, chat, last)
        whole = Rendered(ending.text, spans + ending.answers, ending.prompt, remarks=(*remarks, *ending.remarks))

        growth = len(whole.text) - len(text)  # all of it at the last answer
        places = [place + growth if place > answer.start else place for place in self._unended_calls(chat)]
        return _with_ends(whole, self.ends.after_calls, places) if places else whole

    def _unended_calls(self, chat: Chat) -> list[int]:
        """The places in the text where tool calls close an answer, and the template writes no end token."""
        last = len(chat.messages) - 1
        with_calls = [index for index, message in enumerate(chat.messages) if "tool_calls" in message]
        return [self._finder.end_of_calls(chat, index) for index in with_calls if self.ends.is_added(index, last)]

    def _find_whole(self, text: str, chat: Chat, index: int) -> Answer:
        answer = self._finder.find(text, chat, index)
        message = chat.messages[index]
        content = thoughts.without_thought(message["content"])
        reach = max(answer.start - len(content), 0)  # a generation prompt may hold the answer's first words
        if answer.end <= answer.start or not holds(text[reach : answer.end], content):
            raise RowError(f"the chat template leaves out {turn_left_out(message, index + 1)}")
        return answer

    def _last_answer(self, text: str, answer: Answer, history: str, chat: Chat, index: int) -> Rendered:
        """The text in which the last answer is what a model would write after its prompt, as far as that can be.

        `history` is the text up to the end of the trained answer before it, which must stay.
        """
        message = chat.messages[index]
        prompt = text[: answer.start] if answer.prompt is None else answer.prompt
        written = Rendered(text, [(answer.start, answer.end)], prompt)
        if not thoughts.thought_parts(message):
            return _moved_after_prompt(written)

        may_think = prompt.startswith(history) and not thoughts.closes_thought(prompt)
        if self._loses_thought(text, answer, message):
            if may_think:
                return self._with_thought(prompt, chat, index).remarked(_THOUGHT_RESTORED)
            return _moved_after_prompt(written.remarked(_LAST_THOUGHT_LOST))

        if may_think and thoughts.opens_thought(prompt) and not written.follows_prompt:
            return self._with_thought(prompt, chat, index)
        return _left_in_place(written)

    def _with_thought(self, prompt: str, chat: Chat, index: int) -> Rendered:
        """The prompt, the answer with its thought, and whatever the template writes after an answer's content."""
        message = chat.messages[index]
        marked = {name: value for name, value in message.items() if name not in thoughts.THOUGHT_FIELDS}
        marked["content"] = MARK
        chat = chat.with_messages([*chat.messages[:index], marked, *chat.messages[index + 1 :]])
        marked_text = self._writer.write(chat)
        _, found, after = marked_text.partition(MARK)
        if not found:
            raise RowError(f"the chat template leaves out {turn_left_out(message, index + 1)}")
        rest_length = len(marked_text) - self._finder.find(marked_text, chat, index).end
        text = prompt + thoughts.as_written_after(prompt, message) + after
        return Rendered(text, [(len(prompt), len(text) - rest_length)], prompt)

    def _loses_thought(self, text: str, answer: Answer, message: Message) -> bool:
        parts = thoughts.thought_parts(message)
        if not parts:
            return False
        # A short thought may have the same words as what follows it.
        written = text[answer.start : answer.end].removesuffix(self.ends.token)
        said = thoughts.without_thought(message["content"]).removesuffix(self.ends.token).strip()
        if said:
            before, _, after = written.rpartition(said)
            written = before + after
        return not all(holds(written, part) for part in parts)


def _left_in_place(written: Rendered) -> Rendered:
    return written if written.follows_prompt else written.remarked(_PROMPT_DIFFERS)


def _moved_after_prompt(written: Rendered) -> Rendered:
    """Puts an answer without a thought after what only its prompt adds to its heading, such as an empty thought."""
    ((start, end),) = written.answers
    prompt = written.prompt
    extends_heading = prompt.startswith(written.text[:start]) and not thoughts.opens_thought(prompt)
    if written.follows_prompt or not extends_heading:
        return _left_in_place(written)
    return written._replace(text=prompt + written.text[start:], answers=[(len(prompt), len(prompt) + end - start)])


def _with_ends(rendered: Rendered, token: str, places: Sequence[int]) -> Rendered:
    """The token is put at each place, and belongs to the answer that ends there."""

    def moved(edge: int) -> int:
        return edge + len(token) * sum(place <= edge for place in places)

    last_start, _ = rendered.answers[-1]
    return rendered._replace(
        text=_inserted(rendered.text, token, places),
        answers=[(moved(start), moved(end)) for start, end in rendered.answers],
        prompt=_inserted(rendered.prompt, token, [place for place in places if place <= last_start]),
    )


def _inserted(text: str, token: str, places: Sequence[int]) -> str:
    for place in reversed(places):
        text = text[:place] + token + text[place:]
    return text
