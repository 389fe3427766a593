"""Reads and checks one client's files. Imports no Paddle."""

from dataclasses import dataclass
from typing import Any

from paddle_trainers.config.federated import ClientSettings
from paddle_trainers.console import notice
from paddle_trainers.data.labelled.dataset import LabelledRows, Questions
from paddle_trainers.data.labelled.labels import LabelReader, infer_problem
from paddle_trainers.data.labelled.store import read_splits
from paddle_trainers.data.labelled.tokenizing import TaskLayout
from paddle_trainers.data.text.seq2seq import prepare_seq2seq
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.federated.vocabulary import Vocabulary
from paddle_trainers.models.head_spec import HeadSpec


@dataclass
class ClientData:
    """`head` is the classifier that the data asks for; seq2seq has none."""

    datasets: dict[str, Any]
    head: HeadSpec | None


def read_client_data(client: ClientSettings, vocabulary: Vocabulary, seed: int) -> ClientData:
    settings, codec, positions = client.data(), vocabulary.codec, vocabulary.positions
    names = ["train", "dev", *(["test"] if client.do_predict else [])]
    if client.task == "seq2seq":
        ending = TextTokenizer(codec.backend, {**codec.special_tokens, "eos_token": codec.special_tokens["sep_token"]})
        return ClientData(prepare_seq2seq(settings, ending, names, seed=seed, positions=positions), None)
    if positions < client.max_length != ClientSettings.max_length:
        notice(f"max_length is cut from {client.max_length} to the model's {positions} positions.")
    layout = TaskLayout(client.task, min(client.max_length, positions), doc_stride=client.doc_stride)
    splits = read_splits(settings, layout, codec, names, seed)
    labels = list(splits["train"].labels())
    if client.task == "span_qa":
        no_answer = [] in labels if client.allow_no_answer is None else client.allow_no_answer
        questions = {name: Questions(split, False, single_windows=name == "train") for name, split in splits.items()}
        return ClientData(questions, HeadSpec("span", 1, "cls", no_answer=no_answer))
    if (kind := infer_problem(labels)) != "single_label":
        raise UserError(f"The labels pose a {kind} problem, and a client classifies each row into one class.")
    head = HeadSpec(kind, 1, "cls", LabelReader("train", kind, labels).names())
    datasets = {}
    for name, split in splits.items():
        reader = LabelReader(name, kind, list(split.labels()))
        reader.report_unknown(head.labels)
        datasets[name] = LabelledRows(split, reader, head.labels)
    return ClientData(datasets, head)
