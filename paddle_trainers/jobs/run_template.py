"""A run's weights expect its prompt_template, which an evaluation of them has to be given again."""

from paddle_trainers.checkpoint.manifest import MANIFEST, SETTINGS_FILE
from paddle_trainers.config.data import PLAIN_PROMPT
from paddle_trainers.config.task_names import PROMPT_TASKS
from paddle_trainers.console import notice
from paddle_trainers.jobs.model_sources import model_sources
from paddle_trainers.storage import read_json_object
from paddle_trainers.trainers.arguments import FinetuneArguments


def notice_missing_template(args: FinetuneArguments) -> None:
    if args.do_train or args.task not in PROMPT_TASKS or args.prompt_template != PLAIN_PROMPT:
        return
    _, folder = next(model_sources(args))
    if not ((folder / MANIFEST).exists() and (folder / SETTINGS_FILE).exists()):
        return
    template = read_json_object(folder / SETTINGS_FILE).get("prompt_template", PLAIN_PROMPT)
    if template != PLAIN_PROMPT:
        notice(
            f"The run in {folder} was trained with prompt_template {template!r}, and these prompts go without it. "
            "To score the run as it was trained, set prompt_template to that."
        )
