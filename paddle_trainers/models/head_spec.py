"""What a model's heads are, as its files say. Imports no Paddle."""

import re
from collections.abc import Collection, Mapping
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
_WITHOUT_LAYERS = ("embedding", "yes_no")
_FEWEST_LABELS = {"single_label": 2, "multi_label": 1, "tagging": 2}  # the other kinds take none
_POOLING_FOLDER = "1_Pooling"
_POOLING_KEY_PREFIX = "pooling_mode_"


@dataclass(frozen=True)
class HeadSpec:
    """`depth` linear layers with tanh between them, on a row's pooled tokens or, for PER_TOKEN kinds, on each.

    Runs store these fields by name.
    """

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
        _check_choice("kind", self.kind, KINDS)
        _check_choice("pooling", self.pooling, POOLINGS)
        depth_fits = self.depth == 0 if self.kind in _WITHOUT_LAYERS else self.depth > 0
        if not depth_fits:
            raise UserError(f"A head of kind {self.kind} cannot have depth {self.depth}.")
        self._check_labels()
        if len(set(self.tokens)) != (2 if self.kind == "yes_no" else 0):
            raise UserError(f"Only a yes_no head takes tokens: the two ids of yes and no. Got {list(self.tokens)}.")
        if len(self.label_names) > (2 if self.kind == "span" else 1):
            raise UserError(f"A head takes one label field, or a span head two, and got {list(self.label_names)}.")

    def _check_labels(self) -> None:
        if self.kind in _FEWEST_LABELS:
            fewest = _FEWEST_LABELS[self.kind]
            wanted = f"at least {fewest} different labels"
            labels_fit = len(self.labels) >= fewest and len(set(self.labels)) == len(self.labels)
        else:
            wanted = "no labels"
            labels_fit = not self.labels
        if not labels_fit:
            raise UserError(f"A head of kind {self.kind} takes {wanted}, and got {list(self.labels)[:10]}.")

    @classmethod
    def usual(cls, config: Mapping[str, Any], kind: str, **given: object) -> "HeadSpec":
        """The head that transformers puts on a model with this config, but for the fields `given` that are not None."""
        is_encoder = family_of(config).is_encoder
        fields: dict[str, Any] = {"depth": _usual_depth(kind, is_encoder), "pooling": _usual_pooling(kind, is_encoder)}
        for name, value in given.items():
            if value is not None:
                fields[name] = tuple(value) if isinstance(value, list) else value
        return cls(kind, **fields)

    @property
    def per_token(self) -> bool:
        return self.kind in PER_TOKEN

    def has_bias(self, causal: bool) -> bool:
        if self.bias is not None:
            return self.bias
        return self.per_token or not causal

    @property
    def label_fields(self) -> tuple[str, ...]:
        if self.label_names:
            return self.label_names
        return ("start_positions", "end_positions") if self.kind == "span" else ("labels",)

    @property
    def outputs(self) -> int:
        """The width of the last layer."""
        if self.kind == "span":
            return 2
        return len(self.labels) or 1


def _check_choice(field: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        suggestion = nearest(str(value), choices)
        raise UserError(f"A head's {field} is one of {', '.join(choices)}, not {value!r}.{suggestion}")


def _usual_depth(kind: str, is_encoder: bool) -> int:
    if kind in _WITHOUT_LAYERS:
        return 0
    return 2 if is_encoder and kind not in PER_TOKEN else 1


def _usual_pooling(kind: str, is_encoder: bool) -> str:
    if not is_encoder:
        return "last"
    return "mean" if kind == "embedding" else "cls"


def describe_heads(specs: Mapping[str, HeadSpec], active: str) -> dict[str, Any]:
    """The value of `task_head` in a config."""
    heads = {name: asdict(spec) for name, spec in specs.items()}
    return {"format_version": FORMAT_VERSION, "active": active, "heads": heads}


def heads_in(config: Mapping[str, Any], folder: Path) -> tuple[dict[str, HeadSpec], str]:
    """The heads that a config of ours or of transformers describes, and the name of the active one."""
    saved = config.get("task_head")
    if not saved:
        spec = _transformers_head(config)
        return ({DEFAULT_HEAD: spec} if spec else {}), DEFAULT_HEAD
    try:
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer paddle-trainers. Upgrade the package.")
        specs = {name: HeadSpec.usual(config, **fields) for name, fields in saved["heads"].items()}
        active = saved["active"]
        if active not in specs:
            raise KeyError(active)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder}: the config's task_head is damaged ({error}). Restore it from its source."
        ) from error
    return specs, active


def _transformers_head(config: Mapping[str, Any]) -> HeadSpec | None:
    architectures = config.get("architectures") or [""]
    architecture = architectures[0]
    if architecture.endswith("ForQuestionAnswering"):
        return HeadSpec.usual(config, "span")
    if architecture.endswith("ForMultipleChoice") and family_of(config).torch_head_layers("multiple_choice"):
        return HeadSpec.usual(config, "multiple_choice")
    if architecture.endswith("ForTokenClassification"):
        return HeadSpec.usual(config, "tagging", labels=_transformers_labels(config))
    if not architecture.endswith("ForSequenceClassification"):
        return None

    labels = _transformers_labels(config)
    problem_type = config.get("problem_type")
    if problem_type == PROBLEM_TYPES["multi_label"]:
        return HeadSpec.usual(config, "multi_label", labels=labels)
    if len(labels) <= 1:
        return HeadSpec.usual(config, "regression")
    if problem_type == PROBLEM_TYPES["regression"]:
        raise UserError(f"The model predicts {len(labels)} numbers a row, and regression here predicts one.")
    return HeadSpec.usual(config, "single_label", labels=labels)


def _transformers_labels(config: Mapping[str, Any]) -> list[str]:
    """In the order of the outputs. A label that was never named, such as LABEL_3, is its number."""
    names = config.get("id2label")
    if not names:
        return [str(number) for number in range(config.get("num_labels", 2))]
    return [re.sub(r"^LABEL_(?=\d+$)", "", str(names[number])) for number in sorted(names, key=int)]


def own_pooling(folder: Path) -> str | None:
    """How a sentence-transformers model pools its tokens; None for any other folder."""
    if not (folder / "modules.json").is_file():
        return None
    advice = f"Set pooling to one of {', '.join(POOLINGS)} to train without it."
    dense_layers = sorted(folder.glob("*_Dense"))
    if dense_layers:
        raise UserError(
            f"{folder} passes its vectors through the layer {dense_layers[0].name}, which is not read. {advice}"
        )
    paths = sorted(folder.glob("*_Pooling/config.json"))
    if not paths:
        raise UserError(f"{folder} has modules.json, but not 1_Pooling/config.json, which has its pooling. {advice}")

    settings = read_json_object(paths[0])
    keys = [key for key, is_on in settings.items() if key.startswith(_POOLING_KEY_PREFIX) and is_on]
    modes = [key.removeprefix(_POOLING_KEY_PREFIX) for key in keys] or [str(settings.get("pooling_mode"))]
    for pooling, mode in POOLINGS.items():
        if modes in ([mode], [pooling]):
            return pooling
    raise UserError(f"{paths[0]} asks for the pooling {modes}, which is not offered. {advice}")


def write_pooling(folder: Path, pooling: str, width: int) -> None:
    """The files with which sentence-transformers gives the same vectors."""
    module_paths = {"Transformer": "", "Pooling": _POOLING_FOLDER, "Normalize": "2_Normalize"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{class_name}"}
        for number, (class_name, path) in enumerate(module_paths.items())
    ]
    write_json(folder / "modules.json", modules)
    modes = {_POOLING_KEY_PREFIX + mode: name == pooling for name, mode in POOLINGS.items()}
    write_json(folder / _POOLING_FOLDER / "config.json", {"word_embedding_dimension": width, **modes})
