"""How release 0.1.0 laid out a conversation. data/text/released.py says why that is kept."""

from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.tokenizer.adaptations import Adaptation, adapt
from paddle_trainers.data.tokenizer.answers import shared_prefix_length, shared_suffix_length
from paddle_trainers.data.tokenizer.layout import Layout, Rendered
from paddle_trainers.data.tokenizer.messages import Chat, Message, as_json, is_trained
from paddle_trainers.data.tokenizer.thoughts import without_thought
from paddle_trainers.data.tokenizer.turn_ends import TRIAL_FUNCTION, TRIAL_TOOL, USER_TURN, SpecialTokens
from paddle_trainers.data.tokenizer.writer import MARK, MARKED_ANSWER


class ReleasedLayout(Layout):
    """It judged by trial conversations what a template can write, and found each answer by a mark in its place."""

    def __init__(self, source: str, tokens: SpecialTokens, date: str | None) -> None:
        super().__init__(source, tokens, date)
        self._added_end = "" if self.ends.added_to == "none" else tokens.eos
        marked_tool = {"type": "function", "function": {**TRIAL_FUNCTION, "name": MARK}}
        result = {"role": "tool", "content": MARK, "name": "f", "tool_call_id": "call00001"}
        trials = {
            Adaptation.SYSTEM: Chat([{"role": "system", "content": MARK}, USER_TURN]),
            Adaptation.TOOLS: Chat([USER_TURN], [marked_tool]),
            Adaptation.CALLS: Chat([USER_TURN, _trial_call(MARK)], [TRIAL_TOOL]),
            Adaptation.RESULTS: Chat([USER_TURN, _trial_call("f"), result], [TRIAL_TOOL]),
        }
        self._needed = {each for each, trial in trials.items() if not self._shows_mark(trial)}
        if self._added_end:
            self._needed.add(Adaptation.CALLS)

    def render(self, chat: Chat) -> Rendered:
        try:
            return self._render(adapt(chat, self._needed))
        except RowError:
            return self._render(adapt(chat, self._needed | {Adaptation.TOOLS, Adaptation.CALLS, Adaptation.RESULTS}))

    def _shows_mark(self, trial: Chat) -> bool:
        try:
            return MARK in self._writer.write(trial)
        except RowError:
            return False

    def _render(self, chat: Chat) -> Rendered:
        ended = [
            {**turn, "content": turn["content"] + self._added_end} if turn["role"] == "assistant" else turn
            for turn in chat.messages
        ]
        chat = chat.with_messages(ended)
        text = self._writer.write(chat)
        answers = []
        for index, message in enumerate(chat.messages):
            start, end = self._span(text, chat, index) if is_trained(message) else (0, len(text))
            if not _is_written(message, text[start:end]):
                raise RowError("the chat template leaves out a turn")
            if is_trained(message):
                answers.append((start, end))
        return Rendered(text, answers)

    def _span(self, text: str, chat: Chat, index: int) -> tuple[int, int]:
        messages = chat.messages
        marked = self._writer.write(chat.with_messages([*messages[:index], MARKED_ANSWER, *messages[index + 1 :]]))
        before, found, after = marked.partition(MARK)
        if not found:
            return 0, 0
        start = shared_prefix_length(text, before)
        end = len(text) - shared_suffix_length(text[start:], after)
        if not self._added_end:
            end = self._finder.after_end_token(text, end)
        if "tool_calls" in messages[index] and index + 1 < len(messages):
            up_to_call = self._writer.write(chat.with_messages(messages[: index + 1]))
            if text.startswith(up_to_call):
                end = min(end, len(up_to_call))
        return start, end


def _trial_call(name: str) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _is_written(message: Message, text: str) -> bool:
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    parts = [without_thought(message["content"]).strip(), *names]
    return all(part in text or as_json(part)[1:-1] in text for part in parts)
