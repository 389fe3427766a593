"""A PaddleNLP tokenizer from a hub name, a Hugging Face folder or a PaddleNLP folder."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import paddle_trainers.framework  # noqa: F401

# isort: split
from jinja2 import Template
from paddlenlp.transformers.tokenizer_utils_fast import PretrainedTokenizerFast

from paddle_trainers.data.tokenizer import sandbox
from paddle_trainers.data.tokenizer.environment import JinjaTemplate
from paddle_trainers.data.tokenizer.template_files import named_template
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.models.hub import at_revision, model_folder


class _TemplateInSandbox(Template):
    """PaddleNLP takes only a Jinja `Template`. This one renders as training does, and can be copied and pickled."""

    sandboxed: JinjaTemplate

    def __new__(cls, source: str) -> "_TemplateInSandbox":
        template = object.__new__(cls)
        template.name = "chat_template"
        template.sandboxed = sandbox.run(JinjaTemplate, source)
        return template

    def __getnewargs__(self) -> tuple[str]:
        return (self.sandboxed.source,)

    def render(self, *mappings: Mapping[str, object], **variables: object) -> str:
        return sandbox.run(self.sandboxed.render, dict(*mappings, **variables))


class FolderTokenizer(PretrainedTokenizerFast):
    """PaddleNLP's fast tokenizer, saved in the form that `transformers` and `load_tokenizer` both read."""

    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, **kwargs: object) -> None:
        self._template_source: str | None = None
        super().__init__(**kwargs)

    def init_chat_template(self, chat_template: str | dict[str, Any]) -> None:
        """Compile Jinja source as training does, and remember it for saving."""
        self._template_source = named_template(chat_template)
        self.chat_template = _TemplateInSandbox(self._template_source)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False, **kwargs: object) -> str:
        """Unlike PaddleNLP, this keeps the spaces before punctuation unless asked not to."""
        kwargs.setdefault("clean_up_tokenization_spaces", False)
        return super().decode(token_ids, skip_special_tokens, **kwargs)

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False, **kwargs: object
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens, **kwargs) for ids in sequences]

    def _template_in_use(self) -> str | None:
        """The template's source, unless the user has since set `chat_template` to None."""
        return None if self.chat_template is None else self._template_source

    def save_pretrained(self, save_directory: str | os.PathLike[str], *_: object, **__: object) -> tuple[str, ...]:
        settings = {name: getattr(self, name) for name in ("model_input_names", "padding_side", "model_max_length")}
        settings.update(self.special_tokens_map)
        text_tokenizer = TextTokenizer(self.backend_tokenizer, settings, self._template_in_use())
        text_tokenizer.save_pretrained(os.fspath(save_directory))
        return tuple(os.path.join(save_directory, name) for name in ("tokenizer_config.json", "tokenizer.json"))


def load_tokenizer(name_or_path: str | os.PathLike[str], *, revision: str | None = None) -> PretrainedTokenizerFast:
    """The model's tokenizer, with any built-in padding and truncation off. With no pad token, it pads with EOS."""
    stored = TextTokenizer.from_folder(model_folder(at_revision(name_or_path, revision), weights=False))
    settings = {**stored.kept_settings, **stored.special_tokens}
    marks_second_text = stored.backend.encode("a", "b").type_ids[-1] != 0
    if marks_second_text and "cls_token" in stored.special_tokens:
        settings.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    tokenizer = FolderTokenizer(tokenizer_object=stored.backend, name_or_path=os.fspath(name_or_path), **settings)
    if stored.chat_template is not None:
        tokenizer.init_chat_template(stored.chat_template)
    return tokenizer
