"""The names of the tasks, and the refusal of keys that a task would ignore."""

from collections.abc import Iterable
from dataclasses import dataclass

from paddle_trainers.config.keys import Key
from paddle_trainers.errors import UserError


@dataclass(frozen=True)
class TaskTraits:
    language_model: bool = False  # it predicts text. Every other task has a head, and labels that belong to a row
    losses: tuple[str, ...] = ()  # the values of loss_type
    from_files: bool = True  # `finetune` reads its data. Otherwise it is for datasets that are built in Python
    federated: bool = False  # a client of `federate` may have it


TASKS = {
    "causal_lm": TaskTraits(language_model=True),
    "seq2seq": TaskTraits(language_model=True, federated=True),
    "classification": TaskTraits(federated=True),
    "reranker": TaskTraits(losses=("pointwise", "listwise")),
    "embedding": TaskTraits(losses=("cosine", "contrastive", "online_contrastive", "infonce")),
    "span_qa": TaskTraits(federated=True),
    "tagging": TaskTraits(from_files=False),
    "multiple_choice": TaskTraits(from_files=False),
}
LANGUAGE_MODEL_TASKS = tuple(name for name, traits in TASKS.items() if traits.language_model)
ROW_TASKS = tuple(name for name, traits in TASKS.items() if not traits.language_model)
FINETUNE_TASKS = tuple(name for name, traits in TASKS.items() if traits.from_files)
FEDERATED_TASKS = tuple(name for name, traits in TASKS.items() if traits.federated)
LOSSES = {name: traits.losses for name, traits in TASKS.items() if traits.losses}


def refuse_keys_of_other_tasks(source: object, keys: Iterable[Key], task: str) -> None:
    """Raises UserError if `source` sets one of `keys` that this task does not read."""
    for declared in keys:
        if not declared.serves_task(task) and declared.asks_for_something(source):
            raise UserError(_not_for_task(declared, task))


def _not_for_task(declared: Key, task: str) -> str:
    if declared.tasks != LANGUAGE_MODEL_TASKS:
        return f"{declared.name} is for task={' or '.join(declared.tasks or ())}, and the task is {task}. Remove it."
    message = f"{declared.name} is for language models, and task={task} would ignore it. Remove it."
    if declared.name == "temperature" and task in LOSSES:
        return f"{message} The loss has loss_temperature."
    return message
