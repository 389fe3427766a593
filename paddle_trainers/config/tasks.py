"""The config keys of the tasks whose labels belong to a row, and of sequence parallelism. Imports no Paddle."""

from dataclasses import dataclass, fields
from typing import Any

from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.trainer import JobSettings, TrainerSettings, key, require
from paddle_trainers.errors import UserError, nearest

ROW_TASKS = ("classification", "reranker", "embedding", "span_qa", "tagging", "multiple_choice")
LOSSES = {
    "reranker": ("pointwise", "listwise"),
    "embedding": ("cosine", "contrastive", "online_contrastive", "infonce"),
}
# Each way to pool a row's tokens, and its name in sentence-transformers.
POOLINGS = {"cls": "cls_token", "last": "lasttoken", "mean": "mean_tokens", "max": "max_tokens"}
PROBLEM_TYPES = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
PAIR_FIELDS = ("{text_a}", "{text_b}")
# The tasks that read each key.
_TASKS_OF = {
    **dict.fromkeys(("problem_type", "label_separator"), ("classification",)),
    **dict.fromkeys(("head_depth", "pair_template"), ("classification", "reranker", "span_qa")),
    "pooling": ("classification", "reranker", "embedding"),
    **dict.fromkeys(("loss_type", "loss_temperature", "max_negatives"), ("reranker", "embedding")),
    **dict.fromkeys(("reranker_head", "yes_no_tokens"), ("reranker",)),
    **dict.fromkeys(("contrastive_margin", "max_score", "in_batch_negatives", "false_negative_margin"), ("embedding",)),
    **dict.fromkeys(("matryoshka_sizes", "matryoshka_weights"), ("embedding",)),
    **dict.fromkeys(("doc_stride", "max_answer_length", "allow_no_answer", "no_answer_threshold"), ("span_qa",)),
    "accuracy_unit": ("causal_lm", "seq2seq"),
    "sequence_parallel_size": ("causal_lm", *ROW_TASKS),
}
_LOSSES_OF = {
    "loss_temperature": ("listwise", "infonce"),
    "max_negatives": (*LOSSES["reranker"], "infonce"),
    "contrastive_margin": ("contrastive", "online_contrastive"),
    **dict.fromkeys(("in_batch_negatives", "false_negative_margin"), ("infonce",)),
}
_FOR_LANGUAGE_MODELS = {
    DataSettings: "prompt_template chat_template src_length autoregressive zero_padding greedy_zero_padding",
    TrainerSettings: "neftune neftune_noise_alpha tgt_length top_k top_p temperature metric_tokenizer metric_lowercase",
    JobSettings: "eval_with_do_generation",
}
_ABOVE_ZERO = (
    *("head_depth", "loss_temperature", "max_score", "contrastive_margin", "doc_stride", "max_answer_length"),
    "sequence_parallel_size",
)


@dataclass
class TaskSettings:
    problem_type: str | None = key(None, "single_label, multi_label or regression. Told from the labels if unset.")
    label_separator: str | None = key(None, "Split each label at this text, such as '|', into several.")
    head_depth: int | None = key(None, "Linear layers in a new head: 2 on an encoder's pooled token, otherwise 1.")
    pooling: str | None = key(None, "cls, last, mean or max. By default the model's own.")
    pair_template: str | None = key(None, "How a causal model reads two texts, with {text_a} and {text_b}.")
    loss_type: str | None = key(
        None, "reranker: pointwise or listwise. embedding: cosine, contrastive, online_contrastive or infonce."
    )
    loss_temperature: float | None = key(None, "Divides the scores: 1 for listwise, 0.1 for infonce.")
    max_negatives: int = key(7, "The most negatives that a query is trained on at a time.")
    reranker_head: str | None = key(None, "score, or yes_no for a causal model's logit of yes less that of no.")
    yes_no_tokens: list[str] | None = key(None, "The two tokens of yes_no. By default ' yes' and ' no'.")
    max_score: float = key(1.0, "The score of two texts that mean the same, such as 5. Scores are divided by it.")
    contrastive_margin: float = key(0.5, "The cosine distance beyond which an unlike pair costs nothing.")
    in_batch_negatives: bool = key(True, "infonce also counts the other rows' documents as negatives, on all ranks.")
    false_negative_margin: float | None = key(None, "infonce drops a negative that beats the positive by more.")
    matryoshka_sizes: list[int] | None = key(None, "Train each of these prefixes of the vector.")
    matryoshka_weights: list[float] | None = key(None, "The weight of each prefix's loss. 1 by default.")
    doc_stride: int = key(128, "How many tokens apart the windows of a long context start.")
    max_answer_length: int = key(30, "The most tokens of a predicted answer.")
    allow_no_answer: bool | None = key(None, "Let a prediction be empty. By default if some question has no answer.")
    no_answer_threshold: float = key(0.0, "Predict no answer if its score beats the best span's by more than this.")
    accuracy_unit: str = key("token", "A language model's accuracy counts each token, or each whole sequence.")
    sequence_parallel_size: int = key(1, "Split each sequence of a Llama over this many ranks.")

    @staticmethod
    def taken_from(args: Any, task: str) -> "TaskSettings":
        """Those that `args` has, of whatever class it is, and the defaults for the rest."""
        settings = TaskSettings(
            **{f.name: getattr(args, f.name) for f in fields(TaskSettings) if hasattr(args, f.name)}
        )
        settings._check_own_keys(task)
        refuse_foreign_keys(args, task)
        return settings

    def is_set(self, name: str) -> bool:
        return getattr(self, name) != getattr(TaskSettings, name)

    def check_task_settings(self: Any) -> None:
        """Raises UserError for a value that is wrong, or that the chosen task would ignore."""
        self._check_own_keys(self.task)
        refuse_foreign_keys(self, self.task)

    def _check_own_keys(self, task: str) -> None:
        for name, tasks in _TASKS_OF.items():
            if self.is_set(name) and task not in tasks:
                raise UserError(f"{name} is for task={' or '.join(tasks)}, and the task is {task}. Remove it.")
        choices: dict[str, Any] = {"problem_type": PROBLEM_TYPES, "pooling": POOLINGS, "loss_type": LOSSES.get(task)}
        choices |= {"reranker_head": ("score", "yes_no"), "accuracy_unit": ("token", "sequence")}
        for name, known in choices.items():
            if (value := getattr(self, name)) is not None and value not in known:
                raise UserError(f"{name} must be one of {', '.join(known)}, not {value!r}.{nearest(value, known)}")
        for name in _ABOVE_ZERO:
            require(self, name, getattr(self, name) is None or getattr(self, name) > 0, "above 0")
        for name in ("max_negatives", "false_negative_margin"):
            require(self, name, (getattr(self, name) or 0) >= 0, "at least 0")
        counts = [1] if self.pair_template is None else [self.pair_template.count(name) for name in PAIR_FIELDS]
        require(self, "pair_template", set(counts) == {1}, f"a text with {' and '.join(PAIR_FIELDS)}, once each")
        require(self, "label_separator", self.label_separator != "", "some text")
        require(self, "yes_no_tokens", len(set(self.yes_no_tokens or "yn")) == 2, "two different tokens")
        sizes, weights = self.matryoshka_sizes or [], self.matryoshka_weights or []
        require(
            self, "matryoshka_sizes", len({size for size in sizes if size > 0}) == len(sizes), "distinct and above 0"
        )
        fits = not weights or (len(weights) == len(sizes) and min(weights) > 0)
        require(self, "matryoshka_weights", fits, "a number above 0 for each of matryoshka_sizes")

    def check_loss_keys(self, loss: str) -> None:
        """Once the loss is known, which may take the data."""
        for name, losses in _LOSSES_OF.items():
            if self.is_set(name) and loss not in losses:
                raise UserError(f"{name} is for loss_type={' or '.join(losses)}, and the loss is {loss}. Remove it.")
        if not self.max_negatives and (loss == "listwise" or not self.in_batch_negatives):
            raise UserError(f"With max_negatives=0 the {loss} loss has nothing to compare a positive with. Raise it.")


def refuse_foreign_keys(args: Any, task: str) -> None:
    if task not in ROW_TASKS:
        return
    for settings, names in _FOR_LANGUAGE_MODELS.items():
        for name in names.split():
            if getattr(args, name, getattr(settings, name)) != getattr(settings, name):
                hint = " The loss has loss_temperature." if name == "temperature" and task in LOSSES else ""
                raise UserError(f"{name} is for language models, and task={task} would ignore it. Remove it.{hint}")
    sharding = str(getattr(args, "sharding", "")).lower()
    degrees = (getattr(args, f"{kind}_parallel_degree", 1) for kind in ("tensor", "pipeline"))
    if max(degrees) > 1 or "stage2" in sharding or "stage3" in sharding:
        raise UserError(
            f"task={task} does not run with tensor or pipeline parallelism, or with sharding stage 2 or 3. Use data "
            "parallelism, sharding=stage1 or sequence_parallel_size."
        )
