"""The config keys of the tasks whose labels belong to a row."""

from dataclasses import dataclass

from paddle_trainers.config.checks import above, at_least, must_be, one_of, require
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.config.keys import Effect, Settings, key, keys_of
from paddle_trainers.config.task_names import LOSSES, ROW_TASKS, refuse_keys_of_other_tasks
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.errors import UserError

# Each way to pool a row's tokens, and its name in sentence-transformers.
POOLINGS = {"cls": "cls_token", "last": "lasttoken", "mean": "mean_tokens", "max": "max_tokens"}
PROBLEM_TYPES = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
PAIR_FIELDS = ("{text_a}", "{text_b}")


def _has_each_text_once(template: str) -> bool:
    return all(template.count(name) == 1 for name in PAIR_FIELDS)


def _are_distinct_sizes(sizes: list[int]) -> bool:
    return len(set(sizes)) == len(sizes) and all(size > 0 for size in sizes)


def _are_two_tokens(tokens: list[str]) -> bool:
    return not tokens or len(set(tokens)) == 2


@dataclass
class TaskSettings(Settings):
    problem_type: str | None = key(
        None,
        "single_label, multi_label or regression. Told from the labels if unset.",
        check=one_of(PROBLEM_TYPES),
        tasks=("classification",),
    )
    label_separator: str | None = key(
        None,
        "Split each label at this text, such as '|', into several.",
        check=must_be("some text", lambda text: text != ""),
        effects=Effect.READING,
        tasks=("classification",),
    )
    head_depth: int | None = key(
        None,
        "Linear layers in a new head: 2 on an encoder's pooled token, otherwise 1.",
        check=above(0),
        tasks=("classification", "reranker", "span_qa"),
    )
    pooling: str | None = key(
        None,
        "cls, last, mean or max. By default the model's own.",
        check=one_of(POOLINGS),
        tasks=("classification", "reranker", "embedding"),
    )
    pair_template: str | None = key(
        None,
        "How a causal model reads two texts, with {text_a} and {text_b}.",
        check=must_be(f"a text with {' and '.join(PAIR_FIELDS)}, once each", _has_each_text_once),
        effects=Effect.TOKENIZING,
        tasks=("classification", "reranker", "span_qa"),
    )
    loss_type: str | None = key(
        None, " ".join(f"{task}: {', '.join(losses)}." for task, losses in LOSSES.items()), tasks=tuple(LOSSES)
    )
    loss_temperature: float | None = key(
        None,
        "Divides the scores: 1 for listwise, 0.1 for infonce.",
        check=above(0),
        effects=Effect.REFUSES_RESUME,
        tasks=("reranker", "embedding"),
        losses=("listwise", "infonce"),
    )
    max_negatives: int = key(
        7,
        "The most negatives that a query is trained on at a time.",
        check=at_least(0),
        tasks=("reranker", "embedding"),
        losses=("pointwise", "listwise", "infonce"),
    )
    reranker_head: str | None = key(
        None,
        "score, or yes_no for a causal model's logit of yes less that of no.",
        check=one_of(("score", "yes_no")),
        effects=Effect.TOKENIZING,
        tasks=("reranker",),
    )
    yes_no_tokens: list[str] | None = key(
        None,
        "The two tokens of yes_no. By default ' yes' and ' no'.",
        check=must_be("two different tokens", _are_two_tokens),
        tasks=("reranker",),
    )
    max_score: float = key(
        1.0,
        "The score of two texts that mean the same, such as 5. Scores are divided by it.",
        check=above(0),
        tasks=("embedding",),
    )
    contrastive_margin: float = key(
        0.5,
        "The cosine distance beyond which an unlike pair costs nothing.",
        check=above(0),
        effects=Effect.REFUSES_RESUME,
        tasks=("embedding",),
        losses=("contrastive", "online_contrastive"),
    )
    in_batch_negatives: bool = key(
        True,
        "infonce also counts the other rows' documents as negatives, on all ranks.",
        effects=Effect.REFUSES_RESUME,
        tasks=("embedding",),
        losses=("infonce",),
    )
    false_negative_margin: float | None = key(
        None,
        "infonce drops a negative that beats the positive by more.",
        check=at_least(0),
        effects=Effect.REFUSES_RESUME,
        tasks=("embedding",),
        losses=("infonce",),
    )
    matryoshka_sizes: list[int] | None = key(
        None,
        "Train each of these prefixes of the vector.",
        check=must_be("distinct and above 0", _are_distinct_sizes),
        effects=Effect.REFUSES_RESUME,
        tasks=("embedding",),
    )
    matryoshka_weights: list[float] | None = key(
        None, "The weight of each prefix's loss. 1 by default.", effects=Effect.REFUSES_RESUME, tasks=("embedding",)
    )
    doc_stride: int = key(
        128,
        "How many tokens apart the windows of a long context start.",
        check=above(0),
        effects=Effect.TOKENIZING,
        tasks=("span_qa",),
    )
    max_answer_length: int = key(
        30, "The most tokens of a predicted answer.", check=above(0), effects=Effect.CHANGES_SCORES, tasks=("span_qa",)
    )
    allow_no_answer: bool | None = key(
        None,
        "Let a prediction be empty. By default if some question has no answer.",
        effects=Effect.CHANGES_SCORES,
        tasks=("span_qa",),
    )
    no_answer_threshold: float = key(
        0.0,
        "Predict no answer if its score beats the best span's by more than this.",
        effects=Effect.CHANGES_SCORES,
        tasks=("span_qa",),
    )

    @staticmethod
    def for_task(args: object, task: str) -> "TaskSettings":
        """A copy of these keys of `args`, of whatever class it is. Refuses what the task would ignore."""
        settings = TaskSettings.copy_of(args)
        keys = keys_of(TaskSettings) | keys_of(DataSettings) | keys_of(TrainerSettings)
        # A script may hand the same arguments to a trainer that searches for text, and to this one.
        refuse_keys_of_other_tasks(args, [each for each in keys.values() if Effect.SEARCH not in each.effects], task)
        settings.check_loss_type(task)
        refuse_split_model(args, task)
        return settings

    def check_together(self) -> None:
        weights = self.matryoshka_weights
        if weights:
            fits = len(weights) == len(self.matryoshka_sizes or []) and min(weights) > 0
            require("matryoshka_weights", weights, fits, "a number above 0 for each of matryoshka_sizes")

    def check_loss_type(self, task: str) -> None:
        if self.loss_type is not None:
            one_of(LOSSES[task])("loss_type", self.loss_type)

    def check_loss_keys(self, loss: str) -> None:
        """Refuses what the loss would ignore. It is called once the loss is known, which may take the data."""
        for declared in keys_of(TaskSettings).values():
            if declared.losses and loss not in declared.losses and declared.is_set(self):
                losses = " or ".join(declared.losses)
                raise UserError(f"{declared.name} is for loss_type={losses}, and the loss is {loss}. Remove it.")
        if not self.max_negatives and (loss == "listwise" or not self.in_batch_negatives):
            raise UserError(f"With max_negatives=0 the {loss} loss has nothing to compare a positive with. Raise it.")


def refuse_split_model(args: object, task: str) -> None:
    if task in ROW_TASKS and model_parallel_mode(args):
        raise UserError(
            f"task={task} does not run with tensor or pipeline parallelism, or with sharding stage 3. Use data "
            "parallelism, sharding=stage1 or stage2, or sequence_parallel_size."
        )
