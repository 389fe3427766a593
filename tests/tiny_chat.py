"""Tiny chat models whose every token is one character, so that a text shows its tokens and gives them back."""

import json

from tokenizers import Tokenizer, decoders, models

from tests import tiny

TEMPLATE = (
    "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CHARACTERS = ["\n", "\x1b", *map(chr, range(32, 127)), *map(chr, range(0x100, 0x100 + 160))]


def with_tokenizer(folder, template=TEMPLATE):
    """Replaces the tokenizer of a tiny model's folder. </s> has id 0."""
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(["</s>", *CHARACTERS])}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": template}))
    return folder


def write_model(folder, template=TEMPLATE, **changes):
    return with_tokenizer(tiny.write_model(folder, tie_word_embeddings=False, **changes), template)


def ids_of(text):
    return [0 if each == "\0" else CHARACTERS.index(each) + 1 for each in text.replace("</s>", "\0")]
