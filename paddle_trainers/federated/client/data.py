"""Reads and checks one client's files. Imports no Paddle."""

from collections.abc import Mapping
from dataclasses import dataclass

from paddle_trainers.config.federated import ClientSettings
from paddle_trainers.console import notice
from paddle_trainers.data.io.records import quoted
from paddle_trainers.data.labelled.dataset import LabelledRows, Questions, TaskDataset
from paddle_trainers.data.labelled.labels import LabelReader
from paddle_trainers.data.labelled.problems import infer_problem
from paddle_trainers.data.labelled.released import ReleasedTaskRows
from paddle_trainers.data.labelled.store import TaskSplit, read_splits
from paddle_trainers.data.labelled.tokenizing import TaskLayout
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.text.released import ReleasedRows
from paddle_trainers.data.text.seq2seq import prepare_seq2seq
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.federated.vocabulary import Vocabulary
from paddle_trainers.models.head_spec import HeadSpec

_LabelledData = tuple[Mapping[str, LabelledRows | Questions], HeadSpec]


@dataclass
class ClientData:
    """The datasets by split. `head` is the classifier that the data asks for; seq2seq has none."""

    datasets: Mapping[str, LabelledRows | Questions | TokenDataset]
    head: HeadSpec | None
    tokenizer: TextTokenizer


def read_client_data(client: ClientSettings, vocabulary: Vocabulary, seed: int, *, resumes: bool = False) -> ClientData:
    """If the client `resumes`, its labels are known to be classes."""
    split_names = ["train", "dev", "test"] if client.do_predict else ["train", "dev"]
    settings = client.data()
    if client.task == "seq2seq":
        tokenizer = _ending_with_sep(vocabulary.tokenizer)
        positions = vocabulary.positions
        datasets = prepare_seq2seq(settings, tokenizer, split_names, seed=seed, positions=positions)
        datasets["train"].released = ReleasedRows(settings, tokenizer, seed, is_seq2seq=True, positions=positions)
        return ClientData(datasets, None, tokenizer)

    def labelled_data(splits: Mapping[str, TaskSplit]) -> _LabelledData:
        if client.task == "span_qa":
            return _span_qa_data(splits, client.allow_no_answer)
        return _classification_data(splits, client.labels, resumes)

    def training_dataset(split: TaskSplit) -> TaskDataset:
        datasets, _ = labelled_data({"train": split})
        return datasets["train"]

    tokenizer = vocabulary.tokenizer
    layout = TaskLayout(client.task, _max_length(client, vocabulary.positions), doc_stride=client.doc_stride)
    labelled, head = labelled_data(read_splits(settings, layout, tokenizer, split_names, seed))
    labelled["train"].released = ReleasedTaskRows(settings, layout, tokenizer, seed, training_dataset)
    return ClientData(labelled, head, tokenizer)


def _ending_with_sep(tokenizer: TextTokenizer) -> TextTokenizer:
    """A BERT's tokenizer has no token to end a target."""
    special_tokens = {**tokenizer.special_tokens, "eos_token": tokenizer.special_tokens["sep_token"]}
    return TextTokenizer(tokenizer.backend, special_tokens)


def _max_length(client: ClientSettings, positions: int) -> int:
    was_set = client.max_length != ClientSettings.max_length
    if was_set and client.max_length > positions:
        notice(f"max_length is cut from {client.max_length} to the model's {positions} positions.")
    return min(client.max_length, positions)


def _span_qa_data(splits: Mapping[str, TaskSplit], allow_no_answer: bool | None) -> _LabelledData:
    if allow_no_answer is None:
        allow_no_answer = any(answers == [] for answers in splits["train"].labels())
    datasets = {name: Questions(split, causal=False, single_windows=name == "train") for name, split in splits.items()}
    return datasets, HeadSpec("span", depth=1, pooling="cls", no_answer=allow_no_answer)


def _classification_data(splits: Mapping[str, TaskSplit], listed: list[str] | None, resumes: bool) -> _LabelledData:
    train_labels = list(splits["train"].labels())
    problem = "single_label" if resumes or listed else infer_problem(train_labels)
    if problem != "single_label":
        raise UserError(f"The labels pose a {problem} problem, and a client classifies each row into one class.")
    label_names = _label_names(LabelReader("train", problem, train_labels), listed)
    head = HeadSpec(problem, depth=1, pooling="cls", labels=label_names)
    datasets = {}
    for name, split in splits.items():
        reader = LabelReader(name, problem, list(split.labels()))
        reader.report_unknown(head.labels)
        datasets[name] = LabelledRows(split, reader, head.labels)
    return datasets, head


def _label_names(train: LabelReader, listed: list[str] | None) -> tuple[str, ...]:
    """In one order, however they are listed, so that each class has the same output on every client."""
    if listed is None:
        return train.names()
    unlisted = [name for name in train.counts() if name not in listed]
    if unlisted:
        raise UserError(f"train has labels that the key labels lacks: {quoted(unlisted, 10)}. Add them to it.")
    return LabelReader("The key labels", train.kind, listed).names()
