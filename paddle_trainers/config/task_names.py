"""The names of the tasks, and the refusal of keys that a task would ignore."""

from collections.abc import Iterable
from dataclasses import dataclass

from paddle_trainers.config.keys import Key
from paddle_trainers.errors import UserError


@dataclass(frozen=True)
class TaskTraits:
    language_model: bool = False  # it predicts text
    preferences: bool = False  # it ranks a language model's answers. Every task that does neither has a head
    losses: tuple[str, ...] = ()  # the values of loss_type
    from_files: bool = True  # `finetune` reads its data. Otherwise it is for datasets that are built in Python
    federated: bool = False  # a client of `federate` may have it


TASKS = {
    "causal_lm": TaskTraits(language_model=True),
    "seq2seq": TaskTraits(language_model=True, federated=True),
    "dpo": TaskTraits(
        preferences=True,
        losses=("sigmoid", "hinge", "ipo", "simpo", "dpop", "kto_pair", "sppo_hard", "nca_pair", "or", "orpo"),
    ),
    "kto": TaskTraits(preferences=True),
    "classification": TaskTraits(federated=True),
    "reranker": TaskTraits(losses=("pointwise", "listwise")),
    "embedding": TaskTraits(losses=("cosine", "contrastive", "online_contrastive", "infonce")),
    "span_qa": TaskTraits(federated=True),
    "tagging": TaskTraits(from_files=False),
    "multiple_choice": TaskTraits(from_files=False),
}
LANGUAGE_MODEL_TASKS = tuple(name for name, traits in TASKS.items() if traits.language_model)
PREFERENCE_TASKS = tuple(name for name, traits in TASKS.items() if traits.preferences)
PROMPT_TASKS = (*LANGUAGE_MODEL_TASKS, *PREFERENCE_TASKS)  # whose rows have a prompt
DECODER_TASKS = ("causal_lm", *PREFERENCE_TASKS)  # which train a causal language model
ROW_TASKS = tuple(name for name in TASKS if name not in PROMPT_TASKS)
FINETUNE_TASKS = tuple(name for name, traits in TASKS.items() if traits.from_files)
FEDERATED_TASKS = tuple(name for name, traits in TASKS.items() if traits.federated)
LOSSES = {name: traits.losses for name, traits in TASKS.items() if traits.losses}


def refuse_keys_of_other_tasks(source: object, keys: Iterable[Key], task: str) -> None:
    """Raises UserError if `source` sets one of `keys` that this task does not read."""
    for declared in keys:
        if not declared.serves_task(task) and declared.asks_for_something(source):
            raise UserError(_not_for_task(declared, task))


def _not_for_task(declared: Key, task: str) -> str:
    if declared.tasks not in (LANGUAGE_MODEL_TASKS, PROMPT_TASKS) or task in PREFERENCE_TASKS:
        return f"{declared.name} is for task={' or '.join(declared.tasks or ())}, and the task is {task}. Remove it."
    message = f"{declared.name} is for language models, and task={task} would ignore it. Remove it."
    if declared.name == "temperature" and task in LOSSES:
        return f"{message} The loss has loss_temperature."
    return message
