"""From the data settings to the source of the chat template in use."""

from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice
from paddle_trainers.data.tokenizer import sandbox
from paddle_trainers.data.tokenizer.environment import JinjaTemplate
from paddle_trainers.data.tokenizer.template_files import DEFAULT_TEMPLATE, named_template, with_defaults
from paddle_trainers.data.tokenizer.text_tokenizer import TOKEN_ROLES, TextTokenizer
from paddle_trainers.errors import UserError, nearest

# The variables that every template is given, which therefore are no one's to set.
GIVEN_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", "strftime_now", *TOKEN_ROLES})


def chosen_template(settings: DataSettings, tokenizer: TextTokenizer) -> str | None:
    """The source that `chat_template` selects, with `chat_template_kwargs` as its defaults. None for no template."""
    source = _selected(settings.chat_template, tokenizer)
    if settings.chat_template_date and not writes_date(source):
        notice("chat_template_date has no effect, since no chat template that writes a date is in use")
    if not settings.chat_template_kwargs:
        return source
    if source is None:
        raise UserError("chat_template_kwargs is set, but no chat template is in use. Remove it, or set chat_template.")
    own = sorted(sandbox.run(JinjaTemplate, source).variables - GIVEN_VARIABLES - {"documents"})
    for name in settings.chat_template_kwargs:
        if name not in own:
            known = f"It reads {', '.join(own)}." if own else "It has no variables to set."
            raise UserError(
                f"chat_template_kwargs has {name!r}, which is no variable of the chat template.{nearest(name, own)} "
                f"{known} Correct or remove it."
            )
    return with_defaults(source, settings.chat_template_kwargs)


def default_template(tokenizer: TextTokenizer) -> str:
    leading_text = tokenizer.decode(tokenizer.leading_ids, special_tokens=True)
    if leading_text == tokenizer.special_tokens.get("bos_token"):
        return "{{ bos_token }}" + DEFAULT_TEMPLATE
    return DEFAULT_TEMPLATE


def writes_date(source: str | None) -> bool:
    return source is not None and "strftime_now" in source


def _selected(setting: str | None, tokenizer: TextTokenizer) -> str | None:
    if not setting:
        return tokenizer.chat_template
    if setting.lower() == "none":
        return None
    if setting.lower() == "default":
        return default_template(tokenizer)
    return named_template(setting)
