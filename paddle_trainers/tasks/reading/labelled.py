"""The datasets of the tasks on labelled rows: classification, reranker, embedding and span_qa."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.data.io.records import quoted
from paddle_trainers.data.labelled.dataset import Groups, LabelledRows, Questions, ScoredPairs, TaskDataset
from paddle_trainers.data.labelled.labels import LabelReader
from paddle_trainers.data.labelled.released import ReleasedTaskRows
from paddle_trainers.data.labelled.store import TaskSplit
from paddle_trainers.data.labelled.tokenizing import TaskLayout
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import family_of
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.tasks.objectives.choice import embedding_loss
from paddle_trainers.tasks.reading.preparation import preparation_for


def labelled_datasets(
    splits: Mapping[str, TaskSplit],
    head: HeadSpec,
    settings: FinetuneSettings,
    layout: TaskLayout,
    tokenizer: TextTokenizer,
    seed: int,
) -> dict[str, TaskDataset]:
    """The splits that `read_splits` gave, with their labels in the head's terms."""
    dataset_of = partial(_dataset, head=head, settings=settings, seed=seed)
    datasets = {name: dataset_of(split) for name, split in splits.items()}
    for name, dataset in datasets.items():
        dataset.preparation = preparation_for(name, settings, tokenizer)
    if "train" in datasets:
        datasets["train"].released = ReleasedTaskRows(settings, layout, tokenizer, seed, dataset_of)
    if settings.task == "embedding":
        first = next(iter(datasets.values()))
        _check_embedding_rows(splits, embedding_loss(settings, first), settings.max_score)
    return datasets


def check_fits_head(dataset: object, head: HeadSpec, label_names: Sequence[str] | None) -> None:
    """For one of our datasets, and a head that its user made."""
    if head.label_names or label_names not in (None, ["labels"]):
        raise UserError("label_names is for rows that are already tokenised. For rows of text, set columns instead.")
    if not isinstance(dataset, LabelledRows):
        return
    advice = "Give add_head the kind and the labels of the training set that load_data returns."
    if (dataset.kind, tuple(dataset.labels)) != (head.kind, head.labels):
        raise UserError(
            f"The data is for a {dataset.kind} head with the labels [{quoted(dataset.labels, 10)}], and the model has "
            f"a {head.kind} head with [{quoted(head.labels, 10)}]. {advice}"
        )
    unknown = [name for name in dataset.reader.counts() if name not in head.labels]
    if unknown and dataset.split.name == "train":
        raise UserError(
            f"train has the labels {quoted(unknown, 10)}, and the model's head has {quoted(head.labels, 10)}. {advice}"
        )


def keep_token_types(tokenizer: TextTokenizer, config: Mapping[str, Any]) -> None:
    """Saved without this, an encoder's tokenizer would give transformers no types, and so other scores for a pair."""
    if family_of(config).is_encoder and tokenizer.backend.encode("a", "b").type_ids[-1]:
        tokenizer.kept_settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]


def _dataset(split: TaskSplit, head: HeadSpec, settings: FinetuneSettings, seed: int) -> TaskDataset:
    """The split's rows in the head's terms."""
    is_trained = split.name == "train"
    if settings.task == "classification":
        reader = LabelReader(split.name, head.kind, list(split.labels()))
        reader.report_unknown(head.labels)
        return LabelledRows(split, reader, head.labels)
    if split.form == "question":
        return Questions(split, head.pooling == "last", single_windows=is_trained)
    if split.form == "group":
        return Groups(split, settings.task == "embedding", settings.max_negatives if is_trained else None, seed)
    return ScoredPairs(split, settings.max_score)


def _check_embedding_rows(splits: Mapping[str, TaskSplit], loss: str, max_score: float) -> None:
    takes_pairs = loss != "infonce"
    if "train" in splits and splits["train"].form != ("pair" if takes_pairs else "group"):
        needs = "text_a, text_b and a score" if takes_pairs else "a query with positives"
        raise UserError(f"The {loss} loss needs rows of {needs}, and train has others. Choose another loss_type.")
    for split in splits.values():
        if takes_pairs and split.form == "pair":
            _check_scores(split, loss, max_score)
    if max_score != 1 and (not takes_pairs or all(split.form == "group" for split in splits.values())):
        raise UserError("max_score scales the labels of a loss on pairs, and this run has none. Remove it.")


def _check_scores(split: TaskSplit, loss: str, max_score: float) -> None:
    scores = np.fromiter(split.labels(), float)
    if loss == "cosine":
        wrong = scores[np.abs(scores) > max_score]
        rule = f"at most max_score, {max_score:g}"
    else:
        wrong = scores[~np.isin(scores, (0, max_score))]
        rule = f"0 or max_score, {max_score:g}"
    if len(wrong):
        raise UserError(
            f"{split.name} has the score {wrong.max():g}, and for the {loss} loss a score must be {rule}. Set "
            "max_score to the top of the scale, such as 5, or choose another loss_type."
        )
