"""Prompts for generation, laid out as training lays them out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import TypeAlias

from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice
from paddle_trainers.data.io.encodings import check_text
from paddle_trainers.data.io.records import RowError, counted
from paddle_trainers.data.reading import SplitFiles
from paddle_trainers.data.text.conversation import Conversation, prompt_only
from paddle_trainers.data.text.conversation_tokenizer import ConversationTokenizer, Cut, NeedsTemplate, RenderedExample
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.flags import TURN_FLAGS
from paddle_trainers.data.text.reading import ConversationFile, ConversationReader
from paddle_trainers.data.text.turns import read_turns
from paddle_trainers.data.tokenizer.adaptations import Adaptation
from paddle_trainers.data.tokenizer.template import ChatTemplate
from paddle_trainers.data.tokenizer.template_choice import chosen_template, default_template
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError

Prompt: TypeAlias = str | Sequence[Mapping[str, object]]  # a text, or the turns of a conversation


def stop_ids(settings: DataSettings, tokenizer: TextTokenizer, *, chat: bool) -> tuple[int, ...]:
    """The tokens that end an answer: the template's end of turn, EOS, and those that the model's config names."""
    template = _template(settings, tokenizer, chat)
    end_of_turn = template.end_id if template else tokenizer.eos_id
    return tuple(dict.fromkeys([end_of_turn, tokenizer.eos_id, *tokenizer.model_stop_ids]))


def uncut(settings: DataSettings) -> DataSettings:
    """The settings with which no prompt is too long."""
    return replace(settings, src_length=2**30, max_length=2**31)


def encode_prompt(prompt: Prompt, settings: DataSettings, tokenizer: TextTokenizer, *, chat: bool) -> list[int]:
    """The ids that training would have put before the answer to the prompt."""
    (example,) = encode_prompts([prompt], settings, tokenizer, chat=chat)
    return example.prompt_ids


def encode_prompts(
    prompts: Sequence[Prompt],
    settings: DataSettings,
    tokenizer: TextTokenizer,
    *,
    chat: bool,
    system: str | None = None,
) -> list[Example]:
    """Checks whatever a caller has put into the list. Conversations and `system` need `chat`."""
    rows = []
    for number, prompt in enumerate(prompts):
        where = "the prompt" if len(prompts) == 1 else f"prompts[{number}]"
        try:
            rows.append((where, _with_system(_as_conversation(prompt), system)))
        except RowError as error:
            _refuse(where, error)
    row_tokenizer = ConversationTokenizer(settings, tokenizer, _template(settings, tokenizer, chat), predict=True)
    return list(_encoded(row_tokenizer, row_tokenizer.render_rows(rows, _refuse)))


def read_prompts(
    path: str | Path, settings: DataSettings, tokenizer: TextTokenizer, *, chat: bool, system: str | None = None
) -> Iterator[Example]:
    """The rows of a data file, which need no targets; plain text has one prompt a line.

    The whole file is checked before this returns.
    """
    path = Path(path).expanduser()
    row_tokenizer = ConversationTokenizer(settings, tokenizer, _template(settings, tokenizer, chat), predict=True)
    reader = _PromptReader(SplitFiles("test", [path]), settings)

    def conversations() -> Iterator[tuple[str, Conversation]]:
        for where, conversation in reader:
            if not chat and conversation.pair:
                conversation.needs_template = False
            yield where, _with_system(conversation, system)

    def rendered() -> Iterator[RenderedExample]:
        return row_tokenizer.render_rows(conversations(), lambda where, error: reader.bad.add(where, error))

    try:
        reader.check_usable(sum(1 for _ in rendered()))
    except NeedsTemplate:
        raise UserError(f"{path} holds conversations, but no chat template is in use. Give plain prompts.") from None
    if reader.bad.count:
        notice(f"skipped {counted(reader.bad.count, 'bad row')}:{reader.bad.listing()}")
    for text in reader.notices:
        notice(text)
    return _encoded(row_tokenizer, rendered())


def needs_template(prompts: Sequence[Prompt] | Path, settings: DataSettings) -> bool:
    """Whether any of the prompts, or of the file's rows, is more than a text that a model can go on with."""
    if isinstance(prompts, Path):
        rows = _PromptReader(SplitFiles("test", [prompts.expanduser()]), settings)
        return any(conversation.needs_template for _, conversation in rows)
    return any(isinstance(each, list | tuple) for each in prompts)


class _PromptReader(ConversationReader):
    def _open(self, path: Path) -> ConversationFile:
        return ConversationFile(path, self.settings, self.bad, predict=True, text_is_prompt=True)


def _refuse(where: str, error: RowError) -> None:
    raise UserError(f"Cannot use {where}: {error}.") from error


def _as_conversation(prompt: object) -> Conversation:
    if not isinstance(prompt, str | list | tuple):
        raise RowError(f"it must be a text or a list of turns, not {type(prompt).__name__}")
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise RowError("it is empty")
    if isinstance(prompt, str):
        check_text(prompt, "it")
        return prompt_only(str(prompt))

    turns = [{str(name): turn[name] for name in turn} if isinstance(turn, Mapping) else turn for turn in prompt]
    messages = read_turns(turns, "turns", TURN_FLAGS, remarks=set())
    if messages[-1]["role"] not in ("user", "tool"):
        raise RowError(f"it ends with the {messages[-1]['role']}'s turn, and must end with the one to be answered")
    return Conversation(messages, needs_template=True)


def _with_system(conversation: Conversation, system: str | None) -> Conversation:
    turn = {"role": "system", "content": system}
    if system is None or turn in conversation.messages:
        return conversation
    if any(each["role"] == "system" for each in conversation.messages):
        notice("a conversation has a system turn of its own, and keeps that in the place of the setting system")
        return conversation
    return replace(conversation, messages=[turn, *conversation.messages], pair=False, needs_template=True)


def _template(settings: DataSettings, tokenizer: TextTokenizer, chat: bool) -> ChatTemplate | None:
    if not chat:
        return None
    source = chosen_template(settings, tokenizer) or default_template(tokenizer)
    return ChatTemplate(source, tokenizer, settings.chat_template_date or date.today().isoformat())


def _encoded(row_tokenizer: ConversationTokenizer, examples: Iterable[RenderedExample]) -> Iterator[Example]:
    for example, (row,) in row_tokenizer.encode(examples):
        if row.cuts & (Cut.PROMPT | Cut.TURNS):
            notice("a prompt is too long for src_length or max_length, and has lost its start")
        for adaptation in Adaptation:
            if example.rendered and adaptation.value in example.rendered.adaptations:
                notice(f"the chat template cannot write all of a conversation, so {adaptation.value}")
        if example.rendered and not example.answered:
            for remark in example.rendered.remarks:
                notice(remark)
        yield row_tokenizer.for_generation(example, row)
