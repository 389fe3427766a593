"""What a model's heads are, as its files say. Imports no Paddle."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from paddle_trainers.config.tasks import POOLINGS, PROBLEM_TYPES
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.models.families import family_of
from paddle_trainers.storage import read_json_object, write_json

FORMAT_VERSION = 1
DEFAULT_HEAD = "default"
# Each kind of head, and the tasks that it serves. The first is its task unless a run says otherwise.
KINDS = {
    "single_label": ("classification",),
    "multi_label": ("classification",),
    "regression": ("classification", "reranker"),
    "yes_no": ("reranker",),
    "embedding": ("embedding",),
    "span": ("span_qa",),
    "tagging": ("tagging",),
    "multiple_choice": ("multiple_choice",),
}
PER_TOKEN = ("span", "tagging")
_MODULE = "sentence_transformers.models."


@dataclass(frozen=True)
class HeadSpec:
    """`depth` linear layers with tanh between them, on a row's pooled tokens or, for PER_TOKEN kinds, on each."""

    kind: str
    depth: int
    pooling: str  # a span head pools nothing, and marks "no answer" at the token that this names
    labels: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()  # the ids of yes and no
    pair_template: str | None = None  # how a causal model reads two texts
    no_answer: bool = False  # whether a span head may find no answer
    bias: bool | None = None  # of the last layer. By default there is one, but for a causal model's pooled head
    label_names: tuple[str, ...] = ()  # the fields of a row that hold its labels, if not the usual ones

    def __post_init__(self) -> None:
        for name, choices in (("kind", KINDS), ("pooling", POOLINGS)):
            if (value := getattr(self, name)) not in choices:
                raise UserError(
                    f"A head's {name} is one of {', '.join(choices)}, not {value!r}.{nearest(str(value), choices)}"
                )
        if (self.depth == 0) != (self.kind in ("embedding", "yes_no")) or self.depth < 0:
            raise UserError(f"A head of kind {self.kind} cannot have depth {self.depth}.")
        least = {"single_label": 2, "multi_label": 1, "tagging": 2}.get(self.kind, 0)
        if len(set(self.labels)) != len(self.labels) or len(self.labels) < least or (self.labels and not least):
            wanted = f"at least {least} different labels" if least else "no labels"
            raise UserError(f"A head of kind {self.kind} takes {wanted}, and got {list(self.labels)[:10]}.")
        if len(set(self.tokens)) != (2 if self.kind == "yes_no" else 0):
            raise UserError(f"Only a yes_no head takes tokens: the two ids of yes and no. Got {list(self.tokens)}.")
        if len(self.label_names) > (2 if self.kind == "span" else 1):
            raise UserError(f"A head takes one label field, or a span head two, and got {list(self.label_names)}.")

    @classmethod
    def usual(cls, config: Mapping[str, Any], kind: str, **given: Any) -> "HeadSpec":
        """The head that transformers puts on a model with this config, but for what is `given`."""
        encoder = family_of(config).is_encoder
        depth = 0 if kind in ("embedding", "yes_no") else 2 if encoder and kind not in PER_TOKEN else 1
        pooling = "last" if not encoder else "mean" if kind == "embedding" else "cls"
        given = {name: tuple(x) if isinstance(x, list) else x for name, x in given.items() if x is not None}
        return cls(kind, **{"depth": depth, "pooling": pooling, **given})

    @property
    def per_token(self) -> bool:
        return self.kind in PER_TOKEN

    def has_bias(self, causal: bool) -> bool:
        return self.per_token or not causal if self.bias is None else self.bias

    @property
    def label_fields(self) -> tuple[str, ...]:
        return self.label_names or (("start_positions", "end_positions") if self.kind == "span" else ("labels",))

    @property
    def outputs(self) -> int:
        return 2 if self.kind == "span" else len(self.labels) or 1


def describe_heads(specs: Mapping[str, HeadSpec], active: str) -> dict[str, Any]:
    """The value of `task_head` in a config."""
    return {"format_version": FORMAT_VERSION, "active": active, "heads": {k: asdict(x) for k, x in specs.items()}}


def heads_in(config: Mapping[str, Any], folder: Path) -> tuple[dict[str, HeadSpec], str]:
    """The heads that a config of ours or of transformers describes, and the name of the active one."""
    if not (saved := config.get("task_head")):
        spec = _transformers_head(config)
        return {DEFAULT_HEAD: spec} if spec else {}, DEFAULT_HEAD
    try:
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer paddle-trainers. Upgrade the package.")
        specs = {name: HeadSpec.usual(config, **fields) for name, fields in saved["heads"].items()}
        return specs, {name: name for name in specs}[saved["active"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder}: the config's task_head is damaged ({error}). Restore it from its source."
        ) from error


def _transformers_head(config: Mapping[str, Any]) -> HeadSpec | None:
    architecture = next(iter(config.get("architectures") or ()), "")
    if architecture.endswith("ForQuestionAnswering"):
        return HeadSpec.usual(config, "span")
    if architecture == "BertForMultipleChoice":
        return HeadSpec.usual(config, "multiple_choice")
    if not architecture.endswith(("ForSequenceClassification", "ForTokenClassification")):
        return None
    names = config.get("id2label") or {str(number): f"LABEL_{number}" for number in range(config.get("num_labels", 2))}
    labels = [re.sub(r"^LABEL_(?=\d+$)", "", str(names[key])) for key in sorted(names, key=int)]
    if architecture.endswith("ForTokenClassification"):
        return HeadSpec.usual(config, "tagging", labels=labels)
    if config.get("problem_type") == PROBLEM_TYPES["multi_label"]:
        return HeadSpec.usual(config, "multi_label", labels=labels)
    if len(labels) > 1 and config.get("problem_type") == PROBLEM_TYPES["regression"]:
        raise UserError(f"The model predicts {len(labels)} numbers a row, and regression here predicts one.")
    return HeadSpec.usual(config, "single_label", labels=labels) if labels[1:] else HeadSpec.usual(config, "regression")


def own_pooling(folder: Path) -> str | None:
    """How a sentence-transformers model pools its tokens; None for any other folder."""
    if not (folder / "modules.json").is_file():
        return None
    advice = f"Set pooling to one of {', '.join(POOLINGS)} to train without it."
    if dense := sorted(folder.glob("*_Dense")):
        raise UserError(f"{folder} passes its vectors through the layer {dense[0].name}, which is not read. {advice}")
    if not (files := sorted(folder.glob("*_Pooling/config.json"))):
        raise UserError(f"{folder} has modules.json, but not 1_Pooling/config.json, which has its pooling. {advice}")
    settings = read_json_object(files[0])
    modes = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if key.startswith("pooling_mode_") and on
    ]
    modes = modes or [str(settings.get("pooling_mode"))]
    for pooling, theirs in POOLINGS.items():
        if modes in ([theirs], [pooling]):
            return pooling
    raise UserError(f"{files[0]} asks for the pooling {modes}, which is not offered. {advice}")


def write_pooling(folder: Path, pooling: str, width: int) -> None:
    """The files with which sentence-transformers gives the same vectors."""
    parts = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": _MODULE + kind}
        for number, (kind, path) in enumerate(parts.items())
    ]
    write_json(folder / "modules.json", modules)
    modes = {f"pooling_mode_{theirs}": ours == pooling for ours, theirs in POOLINGS.items()}
    write_json(folder / parts["Pooling"] / "config.json", {"word_embedding_dimension": width, **modes})
