"""Prompts for generation, laid out as training lays them out."""

from collections.abc import Iterable, Iterator
from datetime import date
from pathlib import Path

from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice
from paddle_trainers.data.io.encodings import check_text
from paddle_trainers.data.io.records import RowError, counted
from paddle_trainers.data.reading import SplitFiles
from paddle_trainers.data.text.conversation import Conversation, prompt_only
from paddle_trainers.data.text.conversation_tokenizer import ConversationTokenizer, Cut, NeedsTemplate, RenderedExample
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.reading import ConversationFile, ConversationReader
from paddle_trainers.data.tokenizer.template import ChatTemplate
from paddle_trainers.data.tokenizer.template_choice import chosen_template, default_template
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError


def stop_ids(settings: DataSettings, tokenizer: TextTokenizer, *, chat: bool) -> tuple[int, ...]:
    """The tokens that end an answer: the template's end of turn, EOS, and those that the model's config names."""
    template = _template(settings, tokenizer, chat)
    end_of_turn = template.end_id if template else tokenizer.eos_id
    return tuple(dict.fromkeys([end_of_turn, tokenizer.eos_id, *tokenizer.model_stop_ids]))


def encode_prompt(text: str, settings: DataSettings, tokenizer: TextTokenizer, *, chat: bool) -> list[int]:
    """The ids that training would have put before the answer to `text`."""
    if not text.strip():
        raise UserError("The prompt is empty.")
    row_tokenizer = ConversationTokenizer(settings, tokenizer, _template(settings, tokenizer, chat), predict=True)
    try:
        check_text(text, "it")
        rendered = row_tokenizer.render(prompt_only(text))
    except RowError as error:
        raise UserError(f"Cannot use the prompt: {error}.") from error
    return next(_encoded(row_tokenizer, [rendered])).prompt_ids


def read_prompts(
    path: str | Path, settings: DataSettings, tokenizer: TextTokenizer, *, chat: bool | None
) -> Iterator[Example]:
    """The rows of a data file, which need no targets; plain text has one prompt a line.

    The whole file is checked before this returns. With `chat=None`, a template is used as training would use one.
    """
    path = Path(path).expanduser()
    uses_chat = chosen_template(settings, tokenizer) is not None if chat is None else chat
    row_tokenizer = ConversationTokenizer(settings, tokenizer, _template(settings, tokenizer, uses_chat), predict=True)
    reader = _PromptReader(SplitFiles("test", [path]), settings)

    def conversations() -> Iterator[tuple[str, Conversation]]:
        for where, conversation in reader:
            if chat is False and conversation.pair:
                conversation.needs_template = False
            yield where, conversation

    def rendered() -> Iterator[RenderedExample]:
        return row_tokenizer.render_rows(conversations(), lambda where, error: reader.bad.add(where, error))

    try:
        reader.check_usable(sum(1 for _ in rendered()))
    except NeedsTemplate:
        if chat is None:
            return read_prompts(path, settings, tokenizer, chat=True)
        raise UserError(f"{path} holds conversations, but no chat template is in use. Give plain prompts.") from None
    if reader.bad.count:
        notice(f"skipped {counted(reader.bad.count, 'bad row')}:{reader.bad.listing()}")
    for text in reader.notices:
        notice(text)
    return _encoded(row_tokenizer, rendered())


class _PromptReader(ConversationReader):
    def _open(self, path: Path) -> ConversationFile:
        return ConversationFile(path, self.settings, self.bad, predict=True, text_is_prompt=True)


def _template(settings: DataSettings, tokenizer: TextTokenizer, chat: bool) -> ChatTemplate | None:
    if not chat:
        return None
    source = chosen_template(settings, tokenizer) or default_template(tokenizer)
    return ChatTemplate(source, tokenizer, settings.chat_template_date or date.today().isoformat())


def _encoded(row_tokenizer: ConversationTokenizer, examples: Iterable[RenderedExample]) -> Iterator[Example]:
    for example, (row,) in row_tokenizer.encode(examples):
        if row.cuts & (Cut.PROMPT | Cut.TURNS):
            notice("a prompt is too long for src_length or max_length, and has lost its start")
        if example.rendered and not example.answered:
            for remark in example.rendered.remarks:
                notice(remark)
        yield row_tokenizer.for_generation(example, row)
