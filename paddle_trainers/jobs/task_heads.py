"""Which head a run uses, and its data in that head's terms."""

from collections.abc import Mapping
from typing import Any

from paddle_trainers.checkpoint.loading import tokenizer_folder
from paddle_trainers.console import notice
from paddle_trainers.data.labelled.dataset import Groups, LabelledRows, Questions, ScoredPairs, TaskDataset
from paddle_trainers.data.labelled.labels import LabelReader, infer_problem
from paddle_trainers.data.labelled.store import TaskSplit
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import is_encoder
from paddle_trainers.models.head_spec import KINDS, HeadSpec, own_pooling

PAIR_TEMPLATE = "{text_a}\n{text_b}"
YES_NO_TEMPLATE = "Query: {text_a}\nDocument: {text_b}\nDoes the document answer the query? Say yes or no.\nAnswer:"


class HeadChoice:
    """The model's own head if it fits the settings and the data, and otherwise a new one."""

    def __init__(self, args: Any, config: Mapping[str, Any], held: HeadSpec | None, codec: TextTokenizer) -> None:
        self.args, self.config, self.codec, self.held = args, config, codec, held
        self.kept = held if held and args.task in KINDS[held.kind] else None
        self.yes_no = args.reranker_head == "yes_no" or (not args.reranker_head and self._kept("kind") == "yes_no")
        if self.yes_no != (self._kept("kind") == "yes_no"):
            self.kept = None
        needless = {"head_depth": self.yes_no, "pooling": self.yes_no, "yes_no_tokens": not self.yes_no}
        for name in (name for name, is_needless in needless.items() if is_needless and args.is_set(name)):
            raise UserError(
                f"{name} has no effect with reranker_head={'yes_no' if self.yes_no else 'score'}. Remove it."
            )
        if is_encoder(config) and (self.yes_no or args.pair_template):
            name = "reranker_head=yes_no" if self.yes_no else "pair_template"
            raise UserError(f"{name} is for causal language models, and this is an encoder. Remove it.")

    def _kept(self, name: str) -> Any:
        return getattr(self.kept, name, None)

    @property
    def pair_template(self) -> str | None:
        if is_encoder(self.config) or self.args.task == "embedding":
            return None
        usual = YES_NO_TEMPLATE if self.yes_no else PAIR_TEMPLATE
        return self.args.pair_template or self._kept("pair_template") or usual

    def _yes_no_tokens(self) -> list[int]:
        if self.kept and not self.args.yes_no_tokens:
            return list(self.kept.tokens)
        texts = self.args.yes_no_tokens or [" yes", " no"]
        ids = [self.codec.encode(text, special_tokens=False) for text in texts]
        if any(len(part) != 1 for part in ids):
            raise UserError(f"The tokenizer makes {ids} of {texts}. Set yes_no_tokens to two texts of one token each.")
        return [part[0] for part in ids]

    def _problem(self, splits: Mapping[str, TaskSplit]) -> dict[str, Any]:
        if self.args.pair_template and all(split.shape == "text" for split in splits.values()):
            raise UserError("pair_template joins text_a and text_b, and the rows have one text. Remove it.")
        if "train" not in splits:
            return {"kind": self.args.problem_type or self._kept("kind") or "regression", "labels": None}
        labels = list(splits["train"].labels())
        kind = self.args.problem_type or infer_problem(labels)
        if not self.args.problem_type and kind == "single_label" and self._kept("kind") == "multi_label":
            kind = "multi_label"
        reader = LabelReader("train", kind, labels)
        fits = kind == self._kept("kind") and reader.counts().keys() <= set(self._kept("labels"))
        return {"kind": kind, "labels": self._kept("labels") if fits else reader.names()}

    def _wanted(self, splits: Mapping[str, TaskSplit]) -> dict[str, Any]:
        args = self.args
        if args.task == "classification":
            return self._problem(splits)
        if args.task == "reranker":
            return {"kind": "yes_no", "tokens": self._yes_no_tokens()} if self.yes_no else {"kind": "regression"}
        if args.task == "embedding":
            own = args.pooling or self._kept("pooling") or own_pooling(tokenizer_folder(args.model_name_or_path))
            return {"kind": "embedding", "pooling": own}
        seen = [splits["train"]] if "train" in splits else splits.values()
        some = self._kept("no_answer") or any(label == [] for split in seen for label in split.labels())
        return {"kind": "span", "no_answer": some if args.allow_no_answer is None else args.allow_no_answer}

    def decide(self, splits: Mapping[str, TaskSplit]) -> tuple[HeadSpec, bool]:
        """The head, and whether the model's own weights serve it."""
        given = {"depth": self.args.head_depth, "pooling": self.args.pooling, "pair_template": self.pair_template}
        wanted = {name: x for name, x in {**given, **self._wanted(splits)}.items() if x is not None}
        weighted = [name for name in ("kind", "depth", "labels") if name in wanted]
        if self.kept and all(wanted[name] == getattr(self.kept, name) for name in weighted):
            return HeadSpec.usual(self.config, **{**vars(self.kept), **wanted, "label_names": ()}), True
        if "train" not in splits and wanted["kind"] not in ("embedding", "yes_no"):
            raise UserError(
                f"{self.args.model_name_or_path} has no trained head for task={self.args.task} with these settings. "
                "Set do_train, or name a run that was trained for it."
            )
        if self.held and self.held.depth:
            notice(
                f"The model's own head ({self.held.kind}) does not fit these labels or settings, so it gets a new one."
            )
        return HeadSpec.usual(self.config, **wanted), False


def dataset_for(split: TaskSplit, spec: HeadSpec, args: Any) -> TaskDataset:
    trained = split.name == "train"
    if args.task == "classification":
        reader = LabelReader(split.name, spec.kind, list(split.labels()))
        reader.report_unknown(spec.labels)
        return LabelledRows(split, reader, spec.labels)
    if split.shape == "question":
        return Questions(split, spec.pooling == "last", single_windows=trained)
    if split.shape == "group":
        return Groups(split, args.task == "embedding", args.max_negatives if trained else None, args.seed)
    return ScoredPairs(split, args.max_score)
