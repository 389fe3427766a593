"""From the keys that `finetune` was given to its arguments. It imports Paddle only once it is called."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from paddle_trainers.api.settings.given import GivenValue, typed_values
from paddle_trainers.api.settings.preference_keys import with_preference_keys
from paddle_trainers.api.settings.script_keys import name_idle_noise, without_script_keys
from paddle_trainers.errors import UserError

if TYPE_CHECKING:
    from paddle_trainers.trainers.arguments import FinetuneArguments

_NEEDED = ("model_name_or_path", "dataset_name_or_path", "output_dir")


def finetune_values(given: Mapping[str, GivenValue], *, spelled: str) -> dict[str, Any]:
    """The keywords of FinetuneArguments. `spelled` shows how a key is given outside a config file, with {} for it."""
    given = with_preference_keys(without_script_keys(given))

    from paddle_trainers.trainers.arguments import FinetuneArguments

    values = typed_values(FinetuneArguments, given)
    for name in _NEEDED:
        if not values.get(name):
            raise UserError(f"{name} is not set. Give it in the config file, or as {spelled.format(name)}.")
    return values


def check_has_work(args: "FinetuneArguments", given: Mapping[str, GivenValue]) -> None:
    if not (args.do_train or args.do_eval or args.do_predict):
        raise UserError("There is nothing to do. Set do_train, do_eval or do_predict.")
    name_idle_noise(given)
