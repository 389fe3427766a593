"""The shapes of preference data. Each converts one row to a `Preference`, and a file has the first that fits it."""

import math
import re
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from os.path import commonprefix

from paddle_trainers.data.io.cells import SpelledTurns, cell_value
from paddle_trainers.data.io.fields import as_list, as_text, is_blank
from paddle_trainers.data.io.records import RowError, counted
from paddle_trainers.data.preferences.record import Preference
from paddle_trainers.data.text.conversation import Conversation, from_rounds, prompt_only
from paddle_trainers.data.text.flags import as_flag
from paddle_trainers.data.text.shapes import RowFields, TextShape, with_input_and_history
from paddle_trainers.data.text.turns import role_of
from paddle_trainers.data.tokenizer.messages import Message
from paddle_trainers.data.tokenizer.thoughts import thought_field

_PAIR = ("chosen", "rejected")
_EXTRAS = ("system", "tools", "chat_template_kwargs")
_WITH_INPUT = ("input", "history", *_EXTRAS)
_WHOLE_WORDS = re.compile(r".*\S(?=\s)", re.DOTALL)


def _pair(prompt_field: str, row: RowFields) -> Preference:
    """Where the answers are whole conversations, as in UltraFeedback, their own prompt counts."""
    prompt = _prompt(row, prompt_field)
    answers = [_answer_after(row, prompt_field, name) for name in _PAIR]
    if not any(turn["role"] == "user" for answer in answers for turn in answer):
        return _checked(row, prompt, answers, _PAIR, [True, False])
    if all(answer and answer[0]["role"] == "assistant" for answer in answers):  # they go on from the prompt
        return _implied_by_turns(row, *(prompt.messages + answer for answer in answers))
    said = "\n".join(turn["content"] for answer in answers for turn in answer)
    if any(turn["content"].strip() not in said for turn in prompt.messages):
        column = row.columns[prompt_field]
        row.remarks.add(f"{_named(row, _PAIR)} are whole conversations, so what {column!r} adds is left out")
    return _implied_by_turns(row, *answers)


def _implied_pair(row: RowFields) -> Preference:
    """The prompt is what two conversations, or two texts, begin with."""
    if not any(_holds_turns(row.get(name)) for name in _PAIR):
        return _implied_by_texts(row)
    return _implied_by_turns(row, *(_turns(row, name) for name in _PAIR))


def _implied_by_turns(row: RowFields, chosen: list[Message], rejected: list[Message]) -> Preference:
    earlier = zip(chosen[:-1], rejected[:-1], strict=False)
    prompt = [turn for turn, _ in takewhile(lambda turns: turns[0] == turns[1], earlier)]
    if not prompt or any(turn["role"] == "user" for turn in chosen[len(prompt) :] + rejected[len(prompt) :]):
        raise RowError(f"fields {_named(row, _PAIR)} must be the same conversation up to the user's last turn")
    answers = [chosen[len(prompt) :], rejected[len(prompt) :]]
    return _checked(row, Conversation(prompt), answers, _PAIR, [True, False])


def _implied_by_texts(row: RowFields) -> Preference:
    texts = [row.text(name) for name in _PAIR]
    common = commonprefix(texts)
    if not common.strip():
        raise RowError(
            f"fields {_named(row, _PAIR)} do not begin with the same prompt. If that has a column of its own, set "
            'columns to {"prompt": NAME}'
        )
    extras = [name for name in _EXTRAS if row.has(name)]
    if extras:
        raise RowError(
            f"fields {_named(row, _PAIR)} are whole texts, which get no chat template, so {_named(row, extras)} would "
            "be left out. Give the prompt a column of its own, or remove that"
        )
    words = _WHOLE_WORDS.match(common)
    prompt = words[0] if words else common
    answers = [[_answer(text[len(prompt) :])] for text in texts]
    return Preference(text=prompt, answers=answers, desirable=[True, False])


def _unpaired(prompt_field: str, answer_field: str, label_field: str, row: RowFields) -> Preference:
    answer = _answer_after(row, prompt_field, answer_field)
    return _checked(row, _prompt(row, prompt_field), [answer], [answer_field], [_label(row, label_field)])


def _labelled_conversation(turns_field: str, label_field: str, row: RowFields) -> Preference:
    """The label is that of the last answer."""
    turns = row.turns(row.get(turns_field), turns_field)
    return _checked(row, Conversation(turns[:-1]), [turns[-1:]], [turns_field], [_label(row, label_field)])


def _ranked_responses(row: RowFields) -> Preference:
    """PaddleNLP's rows. `sort` has two numbers, of which the higher is chosen, or else one label."""
    columns = row.columns
    prompts = _texts(row, "src")
    earlier = _texts(row, "tgt") if row.has("tgt") else []
    if len(earlier) != len(prompts) - 1:
        raise RowError(
            f"field {columns['src']!r} has {counted(len(prompts), 'turn')}, so field {columns['tgt']!r} must have "
            f"{counted(len(prompts) - 1, 'earlier answer')}, and it has {len(earlier)}"
        )
    prompt = Conversation(from_rounds(zip(prompts, [*earlier, ""], strict=True)).messages[:-1], pair=not earlier)
    answers = [[_answer(text)] for text in _texts(row, "response")]
    ranks = _listed(row, "sort")
    if len(answers) > 2 or len(ranks) != len(answers):
        raise RowError(
            f"fields {_named(row, ('response', 'sort'))} must have two entries each, or one, and have {len(answers)} "
            f"and {len(ranks)}"
        )
    if len(answers) == 1:
        return _checked(row, prompt, answers, ["response"], [as_flag(ranks[0], columns["sort"])])
    numbers = [rank for rank in ranks if isinstance(rank, int | float) and math.isfinite(rank)]
    if len(set(numbers)) != 2:
        raise RowError(f"field {columns['sort']!r} must hold two different numbers, and is {ranks!r:.60}")
    ordered = answers if numbers[0] > numbers[1] else answers[::-1]
    return _checked(row, prompt, ordered, ["response", "response"], [True, False])


def _pair_shape(name: str, prompt_field: str, *, has_input: bool = False) -> TextShape:
    optional = _WITH_INPUT if has_input else _EXTRAS
    inputs = (prompt_field, *_PAIR)
    return TextShape(name, partial(_pair, prompt_field), inputs, optional=optional, needs_separator=has_input)


def _unpaired_shapes(label: str) -> list[TextShape]:
    trl = ("prompt", "completion", label)
    alpaca = ("instruction", "output", label)
    shapes = [
        TextShape("/".join(trl), partial(_unpaired, *trl), trl, optional=_EXTRAS),
        TextShape(f"Alpaca/{label}", partial(_unpaired, *alpaca), alpaca, optional=_WITH_INPUT, needs_separator=True),
    ]
    for turns in ("conversations", "messages"):
        convert = partial(_labelled_conversation, turns, label)
        shapes.append(TextShape(f"{turns}/{label}", convert, (turns, label), optional=_EXTRAS))
    return shapes


PAIR_SHAPES = [
    TextShape("src/response/sort", _ranked_responses, ("src", "response", "sort"), optional=("tgt", *_EXTRAS)),
    _pair_shape("prompt/chosen/rejected", "prompt"),
    _pair_shape("Alpaca pairs", "instruction", has_input=True),
    _pair_shape("question/chosen/rejected", "question", has_input=True),
    _pair_shape("ShareGPT pairs", "conversations"),
    _pair_shape("messages/chosen/rejected", "messages"),
    TextShape("chosen/rejected", _implied_pair, _PAIR, optional=_EXTRAS),
]
UNPAIRED_SHAPES = [*_unpaired_shapes("label"), *_unpaired_shapes("kto_tag")]


def _prompt(row: RowFields, name: str) -> Conversation:
    if name in ("conversations", "messages") or _holds_turns(row.get(name)):
        return Conversation(row.turns(row.get(name), name))
    if name == "prompt":
        return prompt_only(row.text(name))
    unanswered = with_input_and_history(row, from_rounds([(row.text(name), "")]))
    return Conversation(unanswered.messages[:-1], pair=len(unanswered.messages) == 2)


def _turns(row: RowFields, name: str) -> list[Message]:
    """A field that holds an answer's text, one turn, or a list of turns."""
    value = row.get(name)
    if not _holds_turns(value):
        return [_answer(row.text(name))]
    return row.turns([value] if isinstance(value, dict) else value, name)


def _answer_after(row: RowFields, prompt_field: str, name: str) -> list[Message]:
    """As `_turns`. Where a table spells the turns of the prompt, it may spell the answer as one turn."""
    value = row.get(name)
    if isinstance(value, str) and isinstance(row.get(prompt_field), SpelledTurns):
        spelled = cell_value(f"[{value}]")
        if isinstance(spelled, SpelledTurns) and role_of(spelled[0]) == "assistant":
            return row.turns(spelled, name)
    return _turns(row, name)


def _holds_turns(value: object) -> bool:
    return isinstance(value, list | dict)


def _answer(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _listed(row: RowFields, name: str) -> list[object]:
    """A list, a list that a table's cell spells, or one value."""
    value = row.get(name)
    is_list = isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))
    return as_list(value, row.columns[name]) if is_list else [value]


def _texts(row: RowFields, name: str) -> list[str]:
    return [as_text(item, row.columns[name]) for item in _listed(row, name)]


def _label(row: RowFields, name: str) -> bool:
    return as_flag(row.get(name), row.columns[name])


def _named(row: RowFields, names: Sequence[str]) -> str:
    return " and ".join(repr(row.columns[name]) for name in names)


def _checked(
    row: RowFields, prompt: Conversation, answers: list[list[Message]], fields: Sequence[str], desirable: list[bool]
) -> Preference:
    """`fields` names the field that each answer comes from."""
    if not prompt.messages or prompt.messages[-1]["role"] not in ("user", "tool"):
        raise RowError("the prompt must end with a turn of the user, or with a tool's result")
    if prompt.pair and is_blank(prompt.messages[-1]["content"]):
        raise RowError("the prompt is empty")
    for answer, name in zip(answers, fields, strict=True):
        column = row.columns[name]
        if not answer or answer[0]["role"] != "assistant" or answer[-1]["role"] != "assistant":
            raise RowError(f"the answer in field {column!r} must begin and end with a turn of the assistant")
        last = answer[-1]
        if is_blank(last["content"]) and "tool_calls" not in last and not thought_field(last):
            raise RowError(f"field {column!r} has an empty answer")
        if any(turn.get("weight") == 0 for turn in answer):
            raise RowError(f"field {column!r} marks its answer as not to be trained")
    return Preference(prompt.messages, pair=prompt.pair, answers=answers, desirable=desirable)
