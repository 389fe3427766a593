"""Records templates.json: the ids that `transformers` gives the conversations and templates of template_cases.py.

python -m tests.references.record_templates

It needs transformers, not Paddle. It also trains the two small tokenizers in templates/.
"""

import copy
import datetime
import json
import re
import tempfile
from pathlib import Path

import transformers
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.references import template_cases
from tests.references.template_cases import FAMILIES, FOLDER, ROWS, template_of, variables_of, words

SPECIAL = r"<\|[a-zA-Z_]+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]"


def train_tokenizer(kind):
    """One that merges a space with the word after it, as real ones do."""
    sources = " ".join(template_of(family) for family in FAMILIES)
    special = sorted({*re.findall(SPECIAL, sources), "<|user|>", "<|system|>"})
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = ["\n", *map(chr, range(33, 127))]
    trainer = trainers.BpeTrainer(vocab_size=480, initial_alphabet=alphabet, special_tokens=["<s>", "</s>", *special])
    texts = [turn["content"] for row in ROWS.values() for turn in row["messages"]]
    tokenizer.train_from_iterator([*texts, "assistant user system \n\n", json.dumps(ROWS)], trainer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(FOLDER / f"{kind}.json"), pretty=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def as_the_family_expects(family, messages):
    messages = copy.deepcopy(messages)
    for turn in messages if family == "deepseek_r1" else []:
        for call in turn.get("tool_calls", []):
            turn["content"] = turn["content"] or None
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return messages


def whole_text(tokenizer, family, messages, tools, as_prompt):
    """None if the template refuses the conversation, or leaves out any of it."""
    try:
        text = tokenizer.apply_chat_template(
            as_the_family_expects(family, messages),
            tools=tools,
            chat_template=template_of(family),
            add_generation_prompt=as_prompt,
            tokenize=False,
            **variables_of(family),
        )
    except TemplateError:
        return None
    return text if all(word in text for word in words([messages, tools])) else None


def record(tokenizer, family, row):
    recorded = {}
    text = whole_text(tokenizer, family, row["messages"], row.get("tools"), False)
    if text is not None:
        encoded = tokenizer(text, add_special_tokens=False)
        recorded["ids"] = encoded["input_ids"]
        answers = [match.span(1) for match in re.finditer(FAMILIES[family].answer, text, re.DOTALL)]
        assert len(answers) == sum(turn["role"] == "assistant" for turn in row["messages"]), text
        recorded["trained"] = [
            [encoded.char_to_token(start), encoded.char_to_token(end - 1) + 1] for start, end in answers
        ]
    prompt = whole_text(tokenizer, family, row["messages"][:-1], row.get("tools"), True)
    if prompt is not None:
        recorded["prompt_ids"] = tokenizer(prompt, add_special_tokens=False)["input_ids"]
    return recorded


def record_spaces(settings):
    with tempfile.TemporaryDirectory() as folder:
        template_cases.write_llama_tokenizer(Path(folder), settings)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(template_cases.SPACED_TEXTS, add_special_tokens=False)["input_ids"]


if __name__ == "__main__":
    tokenizers = {kind: train_tokenizer(kind) for kind in ("bytes", "pieces")}
    lines = []
    for family, (kind, _) in FAMILIES.items():
        cases = {name: record(tokenizers[kind], family, row) for name, row in ROWS.items()}
        lines.append(f"{json.dumps(family)}: {json.dumps(cases, separators=(',', ':'))}")
    spaces = [record_spaces(settings) for settings in template_cases.SPACE_SETTINGS]
    today = datetime.date.today().isoformat()
    head = json.dumps({"transformers": transformers.__version__, "date": today, "spaces": spaces})[:-1]
    FOLDER.with_suffix(".json").write_text(head + ', "families": {\n' + ",\n".join(lines) + "\n}}\n")
