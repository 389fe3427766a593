"""A conversation with a model, which keeps the model's cache from turn to turn."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from paddle_trainers.console import notice, own_notices
from paddle_trainers.data.text.prompts import encode_prompt, stop_ids, uncut
from paddle_trainers.errors import UserError
from paddle_trainers.generation.text_stream import text_pieces
from paddle_trainers.jobs.generate import load_generator
from paddle_trainers.jobs.generate_request import GenerationRequest
from paddle_trainers.parallel import process

_START_AFRESH = "start afresh (/reset, or reset() in Python)"


@dataclass
class AnswerDetails:
    """How an answer came about.

    Attributes:
        prompt_tokens: How many tokens the conversation had before the answer.
        cached_tokens: How many of those came from the cache, and were not computed again.
        token_ids: The answer's tokens, with the one that ended it if one did.
        finish_reason: "stop" if the model ended the answer, "length" if `tgt_length` did, and "context" if the model's
            context was full. None while it goes on, or if it was interrupted.
    """

    prompt_tokens: int
    cached_tokens: int = 0
    token_ids: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "context"] | None = None


class ChatSession:
    """A conversation with a model. `chat` makes one.

    Each answer is what `generate` writes for the whole conversation, but the model computes only the tokens that it has
    not read before. No turn is ever dropped to make room: a full context raises `UserError`.

    Attributes:
        last_answer: The `AnswerDetails` of the latest answer; None before the first.
    """

    def __init__(self, request: GenerationRequest) -> None:
        request.require_template("chat", "Use generate")
        if request.settings.num_beams > 1:
            notice("the run's beam search is off, since chat shows each token as it is chosen")
            request.settings = replace(request.settings, num_beams=1, length_penalty=1.0)
        self._request = request
        self._stop_ids = stop_ids(request.settings, request.tokenizer, chat=True)
        self._generator = load_generator(request)
        self._threads = process.threads_in_use()
        self._noticed: set[str] = set()
        self._open_stream: Generator[str, None, None] | None = None
        self.reset()

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of the turns so far, each with `role` and `content`."""
        return [dict(turn) for turn in self._messages]

    def reset(self) -> None:
        """Starts afresh, with the same system turn."""
        self._close_stream()
        system = self._request.settings.system
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self.last_answer: AnswerDetails | None = None

    def send(self, text: str) -> str:
        """Adds a turn of the user's, and returns the model's answer."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """As `send`, but yields the answer in pieces of whole characters as it is written.

        If you stop reading, the conversation keeps the answer as far as you have read it. If you read nothing, it does
        not keep your turn either.

        Raises:
            UserError: At once if the turn is empty or does not fit the model's context, which leaves the conversation
                as it was. After the last piece if the answer has filled the context.
        """
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"A turn must be a text that is not empty, not {text!r:.100}.")
        self._close_stream()
        request = self._request
        turns = [*self._messages, {"role": "user", "content": text}]
        with own_notices(self._noticed):
            prompt = encode_prompt(turns, uncut(request.settings), request.tokenizer, chat=True)
        if request.context_length and len(prompt) > request.context_length:
            raise UserError(
                f"With this turn the conversation has {len(prompt):,} tokens, and the model's context holds "
                f"{request.context_length:,}. Shorten the turn, or {_START_AFRESH}."
            )
        self._open_stream = self._answer(turns, prompt)
        return self._open_stream

    def _close_stream(self) -> None:
        """There is one cache, so an earlier answer that was not read to its end cannot go on."""
        if self._open_stream is not None:
            self._open_stream.close()

    def _answer(self, turns: list[dict[str, str]], prompt: list[int]) -> Generator[str, None, None]:
        details = AnswerDetails(len(prompt))
        self.last_answer = details
        answer = {"role": "assistant", "content": ""}
        with_answer = [*turns, answer]
        for piece in text_pieces(self._text_tokens(prompt, details), self._request.tokenizer):
            answer["content"] += piece
            self._messages = with_answer
            yield piece
        self._messages = with_answer  # also if it is empty

        if details.token_ids[-1] in self._stop_ids:
            details.finish_reason = "stop"
        elif len(details.token_ids) == self._request.settings.tgt_length:
            details.finish_reason = "length"
        else:
            details.finish_reason = "context"
            raise UserError(
                f"The answer is cut off, since it has filled the model's context of {self._request.context_length:,} "
                f"tokens. To go on, {_START_AFRESH}."
            )

    def _text_tokens(self, prompt: list[int], details: AnswerDetails) -> Iterator[int]:
        """The answer's tokens, less the one that ends it. `details` gets them all."""
        tokens = self._generator.stream(prompt, self._stop_ids)
        while True:
            with process.using_threads(self._threads):  # not around the yield, where the caller's code runs
                token = next(tokens, None)
            if token is None:
                return
            if not details.token_ids:
                details.cached_tokens = self._generator.prefix_decoder.kept
            details.token_ids.append(token)
            if token not in self._stop_ids:
                yield token
