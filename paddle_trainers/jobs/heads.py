"""Which head a run on labelled rows uses: the model's own if it fits the settings and the data, or else a new one."""

from collections.abc import Mapping
from typing import Any

from paddle_trainers.checkpoint.model_folders import tokenizer_folder
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.console import notice
from paddle_trainers.data.labelled.labels import LabelReader
from paddle_trainers.data.labelled.problems import infer_problem
from paddle_trainers.data.labelled.store import TaskSplit
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.inputs import model_name
from paddle_trainers.models.head_spec import HeadSpec, own_pooling
from paddle_trainers.tasks.reading.row_layout import reusable_head, uses_yes_no

HeadFields = dict[str, Any]  # some of HeadSpec's fields; None where the run has no wish


class HeadChoice:
    """`own` is the model's active head, and `reusable` the same if it is of a kind that serves this run."""

    def __init__(
        self, args: FinetuneSettings, config: Mapping[str, Any], own: HeadSpec | None, tokenizer: TextTokenizer
    ) -> None:
        self.args = args
        self.config = config
        self.tokenizer = tokenizer
        self.own = own
        self.reusable = reusable_head(args, own)
        self.yes_no = uses_yes_no(args, own)
        self._check_settings()

    def _check_settings(self) -> None:
        idle_keys = ("head_depth", "pooling") if self.yes_no else ("yes_no_tokens",)
        for name in idle_keys:
            if self.args.is_set(name):
                head = "yes_no" if self.yes_no else "score"
                raise UserError(f"{name} has no effect with reranker_head={head}. Remove it.")

    def decide(self, splits: Mapping[str, TaskSplit], pair_template: str | None) -> tuple[HeadSpec, bool]:
        """The head, and whether the model's own weights serve it."""
        args = self.args
        fields: HeadFields = {"depth": args.head_depth, "pooling": args.pooling, "pair_template": pair_template}
        fields |= self._task_fields(splits)
        wanted = {name: value for name, value in fields.items() if value is not None}
        shaping = [name for name in ("kind", "depth", "labels") if name in wanted]
        if self.reusable and all(wanted[name] == getattr(self.reusable, name) for name in shaping):
            return HeadSpec.usual(self.config, **{**vars(self.reusable), **wanted, "label_names": ()}), True
        if "train" not in splits and wanted["kind"] not in ("embedding", "yes_no"):
            raise UserError(
                f"{args.model_name_or_path} has no trained head for task={args.task} with these settings. "
                "Set do_train, or name a run that was trained for it."
            )
        if self.own and self.own.depth:
            notice(
                f"The model's own head ({self.own.kind}) does not fit these labels or settings, so it gets a new one."
            )
        return HeadSpec.usual(self.config, **wanted), False

    def _task_fields(self, splits: Mapping[str, TaskSplit]) -> HeadFields:
        if self.args.task == "classification":
            return self._classification_fields(splits)
        if self.args.task == "reranker":
            return {"kind": "yes_no", "tokens": self._yes_no_tokens()} if self.yes_no else {"kind": "regression"}
        if self.args.task == "embedding":
            return {"kind": "embedding", "pooling": self._embedding_pooling()}
        return {"kind": "span", "no_answer": self._allows_no_answer(splits)}

    def _classification_fields(self, splits: Mapping[str, TaskSplit]) -> HeadFields:
        if self.args.pair_template and all(split.form == "text" for split in splits.values()):
            raise UserError("pair_template joins text_a and text_b, and the rows have one text. Remove it.")
        own = self.reusable
        if "train" not in splits:
            return {"kind": self.args.problem_type or (own.kind if own else "regression")}
        labels = list(splits["train"].labels())
        kind = self.args.problem_type or infer_problem(labels)
        if not self.args.problem_type and kind == "single_label" and own and own.kind == "multi_label":
            kind = "multi_label"
        reader = LabelReader("train", kind, labels)
        if own and own.kind == kind and reader.counts().keys() <= set(own.labels):
            return {"kind": kind, "labels": own.labels}
        return {"kind": kind, "labels": reader.names()}

    def _yes_no_tokens(self) -> list[int]:
        if self.reusable and not self.args.yes_no_tokens:
            return list(self.reusable.tokens)
        texts = self.args.yes_no_tokens or [" yes", " no"]
        ids = [self.tokenizer.encode(text, special_tokens=False) for text in texts]
        if any(len(tokens) != 1 for tokens in ids):
            raise UserError(f"The tokenizer makes {ids} of {texts}. Set yes_no_tokens to two texts of one token each.")
        return [tokens[0] for tokens in ids]

    def _embedding_pooling(self) -> str | None:
        if self.args.pooling:
            return self.args.pooling
        if self.reusable:
            return self.reusable.pooling
        return own_pooling(tokenizer_folder(model_name(self.args)))

    def _allows_no_answer(self, splits: Mapping[str, TaskSplit]) -> bool:
        if self.args.allow_no_answer is not None:
            return self.args.allow_no_answer
        if self.reusable and self.reusable.no_answer:
            return True
        seen = [splits["train"]] if "train" in splits else splits.values()
        return any(answers == [] for split in seen for answers in split.labels())
