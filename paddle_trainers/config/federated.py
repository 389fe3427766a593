"""The config keys of `federate`. Imports no Paddle."""

import re
import zlib
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.trainer import key, require
from paddle_trainers.errors import UserError, nearest

TASKS = ("classification", "span_qa", "seq2seq")
ASSIGN_TASKS = ("mlm", "denoise")
ASSIGN, TUNE = "assign", "tune"  # the stages. With method=atc the second one is Contrast
PRIVATE = {
    "atc": ["classifier", "encoder.pooler", "decoder", "contrast_head"],
    "fedavg": ["classifier", "encoder.pooler", "decoder"],
    "isolated": [""],
}
# The tasks that read each of a client's keys, where not all do.
TASKS_OF = {
    **dict.fromkeys(("doc_stride", "max_answer_length", "allow_no_answer"), ("span_qa",)),
    **dict.fromkeys(("src_length", "label_smoothing", "tgt_length", "min_new_tokens", "num_beams"), ("seq2seq",)),
    **dict.fromkeys(("length_penalty", "no_repeat_ngram_size", "metric_lowercase"), ("seq2seq",)),
}
# A client's own affair. The server and the client must agree on its other keys.
_LOCAL = (
    *("dataset_name_or_path", "columns", "data_format", "data_encoding", "data_sheet", "skip_bad_rows", "dev_fraction"),
    *("max_train_samples", "max_eval_samples", "per_device_eval_batch_size", "do_predict", "max_answer_length"),
    *("tgt_length", "min_new_tokens", "num_beams", "length_penalty", "no_repeat_ngram_size", "metric_lowercase"),
    "allow_no_answer",
)
ATC_KEYS = (
    *("assign_rounds", "assign_steps", "assign_tasks", "assign_clusters", "assign_private", "inside_weight"),
    *("outside_weight", "num_contrast", "contrast_length", "contrast_primary_weight", "contrast_topk"),
    "contrast_temperature",
)


def _at_least(settings: Any, least: int, names: str) -> None:
    for name in names.split():
        require(
            settings, name, getattr(settings, name) is None or getattr(settings, name) >= least, f"at least {least}"
        )


def _one_of(name: str, value: str, choices: Any) -> None:
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}.{nearest(value, choices)}")


def _list_key(default: list[str], purpose: str) -> Any:
    return field(default_factory=default.copy, metadata={"help": f"{purpose} By default {' '.join(default)}."})


@dataclass
class ClientSettings:
    name: str = key("", "Names the client in logs and files.")
    task: str = key("", f"{', '.join(TASKS)}.")
    dataset_name_or_path: str | None = key(None, "A folder with the client's train and dev files.")
    columns: dict[str, str] | None = key(None, "The client's names for the fields.")
    data_format: str = key("auto", "auto, json, csv or text: how a text file is read.")
    data_encoding: str | None = key(None, "The encoding of the data files. Detected if unset.")
    data_sheet: str | None = key(None, "The sheet to read in a workbook.")
    skip_bad_rows: bool = key(False, "Skip and count bad rows instead of stopping.")
    dev_fraction: float = key(0.0, "The share of train to hold out, where there is no dev split.")
    max_train_samples: int | None = key(None, "Use only this many rows of train.")
    max_eval_samples: int | None = key(None, "Use only this many rows of dev, and of test.")
    do_predict: bool = key(False, "After the last round, also predict the test split.")
    max_length: int = key(384, "The most tokens of a row; for seq2seq, of source and target together.")
    per_device_train_batch_size: int = key(16, "Rows of a micro-batch.")
    per_device_eval_batch_size: int = key(32, "Rows of an evaluation batch.")
    gradient_accumulation_steps: int = key(1, "Micro-batches of a step.")
    learning_rate: float = key(5e-4, "The peak rate of each stage.")
    weight_decay: float = key(0.01, "AdamW's decay, of every parameter.")
    warmup_ratio: float = key(0.1, "The share of a stage's steps over which the rate rises.")
    max_grad_norm: float = key(1.0, "Clip the gradient to this norm; 0 does not clip.")
    neighbours: int | None = key(None, "In Contrast, how many clients' updates it takes, with its own. By default all.")
    doc_stride: int = key(128, "span_qa: how many tokens apart a context's windows start.")
    max_answer_length: int = key(30, "span_qa: the most tokens of an answer.")
    allow_no_answer: bool | None = key(None, "span_qa: let a prediction be empty. By default if train has such rows.")
    src_length: int | None = key(None, "seq2seq: the most tokens of a source.")
    label_smoothing: float = key(0.1, "seq2seq: the share of a label's weight that is spread over the other tokens.")
    tgt_length: int = key(100, "seq2seq: the most tokens to generate.")
    min_new_tokens: int = key(1, "seq2seq: the fewest.")
    num_beams: int = key(5, "seq2seq: search with this many beams.")
    length_penalty: float | None = key(
        None, "seq2seq: the power of the length that divides a beam's score. 2 if unset."
    )
    no_repeat_ngram_size: int = key(3, "seq2seq: never write the same run of this many tokens twice.")
    metric_lowercase: bool = key(True, "seq2seq: lower-case text before ROUGE and BLEU.")

    def check(self) -> None:
        is_name = re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", self.name, re.ASCII)
        require(self, "name", bool(is_name), "up to 64 letters, digits, - and _, starting with a letter or a digit")
        _one_of("task", self.task, TASKS)
        _at_least(self, 1, "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps")
        _at_least(self, 1, "neighbours doc_stride max_answer_length tgt_length num_beams")
        _at_least(self, 0, "learning_rate weight_decay max_grad_norm no_repeat_ngram_size")
        _at_least(self, 8, "max_length")
        require(self, "warmup_ratio", 0 <= self.warmup_ratio <= 1, "between 0 and 1")
        require(self, "label_smoothing", 0 <= self.label_smoothing < 0.9, "at least 0 and below 0.9")
        require(self, "min_new_tokens", 0 <= self.min_new_tokens <= self.tgt_length, "between 0 and tgt_length")
        require(self, "length_penalty", abs(self.length_penalty or 0) <= 20, "between -20 and 20")
        require(self, "length_penalty", self.length_penalty is None or self.num_beams > 1, "unset with one beam")
        self.data().check_data_settings()

    def data(self) -> DataSettings:
        given = {f.name: getattr(self, f.name, None) for f in fields(DataSettings)}
        return DataSettings(**{name: value for name, value in given.items() if value is not None})

    @property
    def rows_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps


@dataclass
class RunSettings:
    method: str = key("atc", "atc, fedavg or isolated.")
    model_name_or_path: str = key("google/bert_uncased_L-2_H-128_A-2", "A BERT: a Hugging Face name or a folder.")
    encoder_layers: int | None = key(None, "Keep only this many of its first layers.")
    output_dir: str = key("", "Where results and checkpoints go. Running the command again resumes.")
    overwrite_output_dir: bool = key(False, "Start anew, whatever output_dir holds.")
    seed: int = key(12345, "Decides new weights, the order of rows, and every draw.")
    threads: int | None = key(None, "CPU threads. By default one for each core.")
    rounds: int = key(100, "Rounds on the clients' own tasks. With 0, atc ends after Assign.")
    local_steps: int = key(200, "A client's optimizer steps in each of those.")
    eval_rounds: int = key(1, "Evaluate after every so many of them, and after the last.")
    private: list[str] | None = key(None, "In those rounds, a parameter whose name holds one of these is not sent.")
    assign_rounds: int = key(200, "Rounds of Assign.")
    assign_steps: int = key(50, "A client's optimizer steps in each of those.")
    assign_tasks: list[str] = _list_key([*ASSIGN_TASKS], "What Assign draws from. Round 1 takes the first.")
    assign_clusters: int = key(1, "How many clusters Assign sorts the clients into.")
    assign_private: list[str] = _list_key(["classifier"], "As private, for Assign.")
    atc_load_from: str | None = key(None, "Skip Assign, and start from that of this earlier output_dir.")
    inside_weight: float = key(1.0, "The weight of an update from within a client's group.")
    outside_weight: float = key(0.0, "The weight of one from outside it.")
    num_contrast: int = key(128, "The most rows of the synthetic set.")
    contrast_length: int | None = key(None, "The most positions of each. By default the longest input's.")
    contrast_primary_weight: float = key(0.5, "The share of one drawn client in each synthetic row.")
    contrast_topk: int = key(100, "The most clients that count as positives, and as negatives.")
    contrast_temperature: float = key(1.0, "Divides the cosines of the contrastive loss.")
    listen: str | None = key(None, "Be the server of clients on other machines, at this HOST:PORT.")
    connect: str | None = key(None, "Be a client of the server at this HOST:PORT.")
    client: str | None = key(None, "With connect: which client this machine is.")
    round_timeout: float = key(3600.0, "With listen: seconds to wait for the clients' answers to a request.")
    join_timeout: float = key(3600.0, "With listen: seconds to wait for all clients at the start.")
    insecure: bool = key(False, "Use the network without TLS.")
    tls_ca: str | None = key(None, "The certificate of the authority that signed the server's.")
    tls_certificate: str | None = key(None, "With listen: the server's certificate.")
    tls_key: str | None = key(None, "With listen: its private key.")
    node_keys: dict[str, str] | None = key(None, "With listen: each client's public key, as NAME=FILE.")
    node_key: str | None = key(None, "With connect: this client's private key.")

    def check(self) -> None:
        _one_of("method", self.method, PRIVATE)
        require(self, "output_dir", bool(self.output_dir), "set to a folder")
        require(self, "seed", 0 <= self.seed < 2**31, "between 0 and 2147483647")
        _at_least(self, 1, "encoder_layers threads local_steps eval_rounds assign_rounds assign_steps assign_clusters")
        _at_least(self, 1, "num_contrast contrast_length contrast_topk")
        _at_least(self, 0, "outside_weight")
        _at_least(self, 0 if self.runs_assign else 1, "rounds")
        for name in ("inside_weight", "contrast_temperature", "round_timeout", "join_timeout"):
            require(self, name, getattr(self, name) > 0, "above 0")
        require(self, "contrast_primary_weight", 0 <= self.contrast_primary_weight <= 1, "between 0 and 1")
        require(self, "assign_tasks", bool(self.assign_tasks), "a list of at least one task")
        for task in self.assign_tasks:
            _one_of("Each of assign_tasks", task, ASSIGN_TASKS)
        if self.atc_load_from and self.method != "atc":
            raise UserError(f"atc_load_from is for method=atc, and the method is {self.method}. Remove it.")

    @property
    def runs_assign(self) -> bool:
        return self.method == "atc" and not self.atc_load_from

    def private_in(self, stage: str) -> list[str]:
        if stage == ASSIGN:
            return self.assign_private
        return PRIVATE[self.method] if self.private is None or self.method == "isolated" else self.private

    def is_private(self, stage: str, name: str) -> bool:
        return any(part in name for part in self.private_in(stage))

    def parts(self, stage: str, task: str | None = None) -> list[str]:
        """What a model has beside its encoder and its classifier. The server's has no task."""
        if self.method == "atc":
            return ["decoder", "mlm_head" if stage == ASSIGN else "contrast_head"]
        return ["decoder"] if task == "seq2seq" or not self.is_private(stage, "decoder.") else []

    def schedule(self, stage: str) -> tuple[int, int]:
        """The stage's rounds, and the steps of each."""
        return (self.assign_rounds, self.assign_steps) if stage == ASSIGN else (self.rounds, self.local_steps)

    def stage_name(self, stage: str) -> str:
        return stage if stage == ASSIGN else "contrast" if self.method == "atc" else self.method

    def seed_for(self, *words: str) -> int:
        """A seed for each purpose and client, which does not depend on who else takes part."""
        sequence = np.random.SeedSequence([self.seed, *(zlib.crc32(word.encode()) for word in words)])
        return int(sequence.generate_state(1)[0] >> 1)

    def agreed(self, client: ClientSettings) -> dict[str, Any]:
        """What shapes this client's training: the same on both machines, and before and after an interruption."""
        names = ["method", "encoder_layers", "seed", "rounds", "local_steps", *(ATC_KEYS * (self.method == "atc"))]
        values = {name: getattr(self, name) for name in names}
        values |= {"private": self.private_in(TUNE), "atc_load_from": "set" if self.atc_load_from else None}
        values |= {name: value for name, value in asdict(client).items() if name not in _LOCAL}
        return {name: "unset" if value is None else value for name, value in values.items()}
