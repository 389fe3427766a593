"""Prompts for generation, laid out as training lays them out."""

from collections.abc import Iterator
from pathlib import Path

from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice
from paddle_trainers.data.io.encodings import check_text
from paddle_trainers.data.io.records import BadRows, RowError, counted
from paddle_trainers.data.text.conversation_tokenizer import ConversationTokenizer, NeedsTemplate, RenderedExample
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.shapes import ConversationFile, prompt_only
from paddle_trainers.data.text.tokenizing import check_usable
from paddle_trainers.data.tokenizer.template import ChatTemplate, chosen_template, default_template
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError


def _template(settings: DataSettings, codec: TextTokenizer, chat: bool) -> ChatTemplate | None:
    if not chat:
        return None
    return ChatTemplate(chosen_template(settings.chat_template, codec) or default_template(codec), codec)


def stop_ids(settings: DataSettings, codec: TextTokenizer, *, chat: bool) -> tuple[int, ...]:
    """The tokens that end an answer: the template's end of turn, EOS, and those that the model's config names."""
    template = _template(settings, codec, chat)
    return tuple(dict.fromkeys([template.end_id if template else codec.eos_id, codec.eos_id, *codec.model_stop_ids]))


def encode_prompt(text: str, settings: DataSettings, codec: TextTokenizer, *, chat: bool) -> list[int]:
    """The ids that training would have put before the answer to `text`."""
    if not text.strip():
        raise UserError("The prompt is empty.")
    encoder = ConversationTokenizer(settings, codec, _template(settings, codec, chat), predict=True)
    try:
        check_text(text, "it")
        draft = encoder.draft(prompt_only(text))
    except RowError as error:
        raise UserError(f"Cannot use the prompt: {error}.") from error
    return next(_examples(encoder, iter([draft]))).prompt_ids


def read_prompts(
    path: str | Path, settings: DataSettings, codec: TextTokenizer, *, chat: bool | None
) -> Iterator[Example]:
    """The rows of a data file, which need no targets; plain text has one prompt a line.

    The whole file is checked before this returns. With `chat=None`, a template is used as training would use one.
    """
    path = Path(path).expanduser()
    uses_chat = chosen_template(settings.chat_template, codec) is not None if chat is None else chat
    encoder = ConversationTokenizer(settings, codec, _template(settings, codec, uses_chat), predict=True)

    def drafts(bad: BadRows) -> Iterator[RenderedExample]:
        for record, conversation in ConversationFile(path, settings, bad, prompts=True):
            if chat is False and conversation.pair:
                conversation.needs_template = False
            try:
                yield encoder.draft(conversation)
            except RowError as error:
                bad.add(record.where, error)

    bad = BadRows()
    try:
        check_usable([path], settings, bad, sum(1 for _ in drafts(bad)), 0)
    except NeedsTemplate:
        if chat is None:
            return read_prompts(path, settings, codec, chat=True)
        raise UserError(f"{path} holds conversations, but no chat template is in use. Give plain prompts.") from None
    if bad.count:
        notice(f"skipped {counted(bad.count, 'bad row')}:{bad.listing()}")
    return _examples(encoder, drafts(BadRows()))


def _examples(encoder: ConversationTokenizer, drafts: Iterator[RenderedExample]) -> Iterator[Example]:
    for draft, (row,) in encoder.encode(drafts):
        if {"prompt", "turns"} & set(row.cuts):
            notice("a prompt is too long for src_length or max_length, and has lost its start")
        yield encoder.example(draft, row)
