"""A chat template as the rest of the package uses it. The work is layout.py's, and is done in the sandbox."""

from collections.abc import Iterator, Sequence
from functools import partial

from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.tokenizer import sandbox
from paddle_trainers.data.tokenizer.layout import Layout, Rendered
from paddle_trainers.data.tokenizer.messages import Chat
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.data.tokenizer.turn_ends import SpecialTokens


class ChatTemplate:
    """`date` is the day that the template takes for today, if not the present one."""

    def __init__(
        self, source: str, tokenizer: TextTokenizer, date: str | None = None, layout: type[Layout] = Layout
    ) -> None:
        backend = tokenizer.backend
        tokens = SpecialTokens(
            by_role=tokenizer.special_tokens,
            added=[token.content for token in backend.get_added_tokens_decoder().values()],
            stops=[backend.id_to_token(index) for index in tokenizer.model_stop_ids],
        )
        self._layout = sandbox.run(partial(layout, tokens=tokens, date=date), source)
        self.end_token = self._layout.ends.token
        self.end_id: int = backend.token_to_id(self.end_token)

    def render(self, chat: Chat) -> Rendered:
        """Raises RowError if the template cannot write it."""
        return sandbox.run(self._layout.render, chat)

    def render_each(self, chats: Sequence[Chat]) -> Iterator[Rendered | RowError]:
        """Quicker than one by one. Any other error is raised when its conversation's turn comes."""
        for result in sandbox.run_each(self._layout.render, chats):
            if isinstance(result, Exception) and not isinstance(result, RowError):
                raise result
            yield result
