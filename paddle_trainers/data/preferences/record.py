"""The common record of preference data, which every shape in shapes.py is converted to."""

from dataclasses import dataclass, field

from paddle_trainers.data.text.conversation import Conversation
from paddle_trainers.data.tokenizer.messages import Message


@dataclass
class Preference(Conversation):
    """A prompt, which is all that the inherited fields hold, and its answers: the chosen and the rejected, or one.

    An answer is an assistant's turn, or several with the results of its tool calls between them. After a prompt that is
    plain `text`, it is one turn that holds the rest of that text.
    """

    answers: list[list[Message]] = field(default_factory=list)
    desirable: list[bool] = field(default_factory=list)

    @property
    def has_target(self) -> bool:
        return True

    @property
    def has_equal_answers(self) -> bool:
        return len(self.answers) == 2 and self.answers[0] == self.answers[1]

    @property
    def characters(self) -> int:
        return super().characters + sum(len(turn["content"]) for answer in self.answers for turn in answer)

    def answered_with(self, answer: list[Message]) -> Conversation:
        """Earlier answers are context, and are not scored."""
        if self.text is not None:
            return Conversation(text=self.text + answer[0]["content"])
        context = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in self.messages]
        needs_template = self.needs_template or not _is_text(answer)
        return Conversation(context + answer, self.tools, needs_template=needs_template, variables=self.variables)

    def to_json(self) -> dict[str, object]:
        prompt: object = self.messages
        answers: list[object] = list(self.answers)
        if self.text is not None:
            prompt = None
            answers = [self.text + answer[0]["content"] for answer in self.answers]
        elif self.pair and all(map(_is_text, self.answers)):
            prompt = self.messages[0]["content"]
            answers = [answer[0]["content"] for answer in self.answers]
        row: dict[str, object] = {"prompt": prompt}
        if len(answers) == 2:
            row |= {"chosen": answers[0], "rejected": answers[1]}
        else:
            row |= {"completion": answers[0], "label": self.desirable[0]}
        row |= {"tools": self.tools or None, "chat_template_kwargs": self.variables or None}
        return {name: value for name, value in row.items() if value is not None}


def _is_text(answer: list[Message]) -> bool:
    return len(answer) == 1 and answer[0].keys() == {"role", "content"}
