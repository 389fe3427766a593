"""The config keys of `federate`. Those that `finetune` has too are its declarations, often with another default."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from paddle_trainers.config.checks import above, at_least, between, must_be, one_of, require, share_below, valid_seed
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.generation import check_min_new_tokens
from paddle_trainers.config.keys import Effect, KeyGroup, Settings, key, key_like, keys_of, keys_with, own_keys
from paddle_trainers.config.sources import Sources
from paddle_trainers.config.task_names import FEDERATED_TASKS
from paddle_trainers.errors import UserError

# The two stages. With method=atc the second one is Contrast.
ASSIGN = "assign"
TUNE = "tune"
ASSIGN_TASKS = ("mlm", "denoise")
# Each method, and the parameters that its clients keep to themselves by default. Every name holds the empty text.
PRIVATE = {
    "atc": ["classifier", "encoder.pooler", "decoder", "contrast_head"],
    "fedavg": ["classifier", "encoder.pooler", "decoder"],
    "isolated": [""],
}
CLASSIFIER_PARAMETERS = ("classifier.layers.0.weight", "classifier.layers.0.bias")

_MOST_SOURCES = 10
_LOCAL = Effect.CLIENT_LOCAL
_SCORING = Effect.CLIENT_LOCAL | Effect.CHANGES_SCORES
_AGREED = Effect.REFUSES_RESUME
_ATC = ("atc",)
_FEDAVG = ("fedavg",)
_SHARING = ("atc", "fedavg")
_SEQ2SEQ = ("seq2seq",)
# Agreed keys that release 0.1.0 lacks. They are spelled out after the method or the task, and only where they are set,
# so that the stored runs and the machines of that release still agree with a run that does without them.
_METHOD_OPTIONS = ("copy_cross_attention", "share_heads", "regroup_rounds", "contrast_weight")
_TASK_OPTIONS = ("group",)


def _is_client_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.ASCII) is not None


_check_name = must_be("up to 64 letters, digits, - and _, starting with a letter or a digit", _is_client_name)


def _check_assign_tasks(name: str, tasks: list[str]) -> None:
    require(name, tasks, bool(tasks), "a list of at least one task")
    for task in tasks:
        one_of(ASSIGN_TASKS)(f"Each of {name}", task)


@dataclass
class ClientSettings(Settings):
    name: str = key("", "Names the client in logs and files.", check=_check_name)
    task: str = key("", "classification (one label a row), span_qa or seq2seq.", check=one_of(FEDERATED_TASKS))
    group: str | None = key(
        None,
        "Average only with the clients of this group, which keeps a model of its own. Those with none form one group.",
        check=_check_name,
        methods=_FEDAVG,
    )
    labels: list[str] | None = key(
        None,
        "All classes of the task, in any order, for a client whose own rows may lack some. By default those of train.",
        effects=_LOCAL,
        tasks=("classification",),
    )
    dataset_name_or_path: Sources | None = key_like(FinetuneSettings, "dataset_name_or_path", effects=_LOCAL)
    columns: dict[str, str] | None = key_like(FinetuneSettings, "columns", effects=_LOCAL)
    data_format: str = key_like(FinetuneSettings, "data_format", effects=_LOCAL)
    data_encoding: str | None = key_like(FinetuneSettings, "data_encoding", effects=_LOCAL)
    data_sheet: str | None = key_like(FinetuneSettings, "data_sheet", effects=_LOCAL)
    skip_bad_rows: bool = key_like(FinetuneSettings, "skip_bad_rows", effects=_LOCAL)
    dev_fraction: float = key_like(FinetuneSettings, "dev_fraction", effects=_LOCAL)
    max_train_samples: int | None = key_like(FinetuneSettings, "max_train_samples", effects=_LOCAL)
    max_eval_samples: int | None = key_like(FinetuneSettings, "max_eval_samples", effects=_LOCAL)
    do_predict: bool = key(False, "After the last round, also predict the test split.", effects=_LOCAL)
    max_length: int = key_like(
        FinetuneSettings,
        "max_length",
        default=384,
        help="The most tokens of a row; for seq2seq, of its source and target together.",
        check=at_least(8),
    )
    per_device_train_batch_size: int = key_like(
        FinetuneSettings, "per_device_train_batch_size", default=16, help="Rows of a micro-batch."
    )
    per_device_eval_batch_size: int = key_like(
        FinetuneSettings, "per_device_eval_batch_size", default=32, help="Rows of an evaluation batch.", effects=_LOCAL
    )
    gradient_accumulation_steps: int = key_like(
        FinetuneSettings, "gradient_accumulation_steps", default=1, help="Micro-batches of a step."
    )
    learning_rate: float = key_like(
        FinetuneSettings, "learning_rate", default=5e-4, help="The peak rate of each stage."
    )
    weight_decay: float = key_like(
        FinetuneSettings, "weight_decay", default=0.01, help="AdamW's decay, of every parameter."
    )
    warmup_ratio: float = key(
        0.1, "The share of a stage's steps over which the rate rises. It then falls linearly to 0.", check=between(0, 1)
    )
    max_grad_norm: float = key_like(
        FinetuneSettings, "max_grad_norm", default=1.0, help="Clip the gradient to this norm; 0 does not clip."
    )
    bf16: bool = key(
        False,
        "Multiply in bfloat16, as finetune does. Weights and updates stay in float32.",
        effects=_LOCAL,
        page="reference/models.md#bf16-on-a-cpu",
    )
    neighbours: int | None = key(
        None,
        "In Contrast, how many clients' updates it takes: its own, and those most like it by cosine. By default all, "
        "which leaves the contrastive loss no negatives and makes it 0.",
        check=at_least(1),
        methods=_ATC,
    )
    doc_stride: int = key_like(FinetuneSettings, "doc_stride", check=at_least(1))
    max_answer_length: int = key_like(FinetuneSettings, "max_answer_length", check=at_least(1), effects=_SCORING)
    allow_no_answer: bool | None = key_like(FinetuneSettings, "allow_no_answer", effects=_SCORING)
    src_length: int | None = key_like(
        FinetuneSettings, "src_length", default=None, help="The most tokens of a source.", tasks=_SEQ2SEQ
    )
    label_smoothing: float = key_like(
        FinetuneSettings,
        "label_smoothing",
        default=0.1,
        help="In training, the share of a label's weight that is spread over the other tokens but the pad token.",
        check=share_below(0.9),
        tasks=_SEQ2SEQ,
    )
    tgt_length: int = key_like(FinetuneSettings, "tgt_length", default=100, effects=_SCORING, tasks=_SEQ2SEQ)
    min_new_tokens: int = key_like(FinetuneSettings, "min_new_tokens", default=1, effects=_SCORING, tasks=_SEQ2SEQ)
    num_beams: int = key_like(FinetuneSettings, "num_beams", default=5, effects=_SCORING, tasks=_SEQ2SEQ)
    length_penalty: float | None = key_like(
        FinetuneSettings,
        "length_penalty",
        default=None,
        help="The power of the length that divides a beam's score. 2 if unset.",
        effects=_SCORING,
        tasks=_SEQ2SEQ,
    )
    no_repeat_ngram_size: int = key_like(
        FinetuneSettings, "no_repeat_ngram_size", default=3, effects=_SCORING, tasks=_SEQ2SEQ
    )
    metric_lowercase: bool = key_like(
        FinetuneSettings,
        "metric_lowercase",
        default=True,
        help="Lower-case text before ROUGE and BLEU, since an uncased BERT writes lower case.",
        effects=_SCORING,
        tasks=_SEQ2SEQ,
    )

    def check_together(self) -> None:
        check_min_new_tokens(self.min_new_tokens, self.tgt_length)
        if self.num_beams == 1:
            require("length_penalty", self.length_penalty, self.length_penalty is None, "unset with one beam")
        self.data().check()
        if len(self.data().sources()) > _MOST_SOURCES:
            raise UserError(f"A client has at most {_MOST_SOURCES} sources, since it reports each. Join some by globs.")

    def data(self) -> DataSettings:
        names = [name for name in keys_of(DataSettings) if getattr(self, name, None) is not None]
        return DataSettings(**{name: getattr(self, name) for name in names})

    @property
    def rows_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps


@dataclass
class NetworkSettings(Settings):
    """The keys of a federation whose clients are on other machines."""

    listen: str | None = key(None, "Be the server of clients on other machines, at this HOST:PORT.")
    connect: str | None = key(
        None,
        "Be a client of the server at this HOST:PORT. It goes through https_proxy (http_proxy with insecure), unless "
        "no_proxy names the server or that is on the loopback.",
    )
    client: str | None = key(None, "With connect: which client this machine is.")
    round_timeout: float = key(
        3600.0,
        "With listen: seconds to wait for the clients' answers to a request, their sending included. A late client is "
        "left out of the round.",
        check=above(0),
    )
    join_timeout: float = key(
        3600.0,
        "With listen: seconds to wait for all clients at the start. A resumed run then goes on with those that came.",
        check=above(0),
    )
    insecure: bool = key(False, "Use the network without TLS.")
    tls_ca: str | None = key(
        None,
        "The certificate of the authority that signed the server's. A client without it trusts the public authorities.",
    )
    tls_certificate: str | None = key(
        None,
        "With listen: the server's certificate. Since the server connects to itself, this must also name the host in "
        "listen, or 127.0.0.1 if that is 0.0.0.0.",
    )
    tls_key: str | None = key(None, "With listen: its private key.")
    node_keys: dict[str, str] | None = key(
        None,
        "With listen: each client's public key, as NAME=FILE. Only these connect, and each serves only its own client. "
        "If unset, anyone may join.",
    )
    node_key: str | None = key(None, "With connect: this client's private key.")


@dataclass
class RunSettings(NetworkSettings):
    method: str = key(
        "atc",
        "atc (Assign-Then-Contrast) keeps a model for each client, and adds the mean update of those that resemble it. "
        "fedavg keeps one for each group. With isolated, each client trains alone.",
        check=one_of(PRIVATE),
        effects=_AGREED,
    )
    model_name_or_path: str = key(
        "google/bert_uncased_L-2_H-128_A-2",
        "A BERT with [unused] tokens in its vocabulary: a Hugging Face name or a folder.",
    )
    encoder_layers: int | None = key(
        None, "Keep only this many of its first layers.", check=at_least(1), effects=_AGREED
    )
    copy_cross_attention: bool = key(
        False,
        "Start a new decoder's cross-attention as a copy of its self-attention, and not at random as the paper does. "
        "It then learns to read the source in far fewer steps.",
        effects=_AGREED,
    )
    output_dir: str = key(
        "",
        "Where results and checkpoints go. Running the command again resumes.",
        check=must_be("set to a folder", bool),
    )
    overwrite_output_dir: bool = key(False, "Start anew, whatever output_dir holds.")
    data_is_unchanged: bool = key_like(FinetuneSettings, "data_is_unchanged")
    seed: int = key(12345, "Decides new weights, the order of rows, and every draw.", check=valid_seed, effects=_AGREED)
    threads: int | None = key_like(FinetuneSettings, "threads", help="CPU threads. By default one for each core.")
    rounds: int = key(100, "Rounds on the clients' own tasks. With 0, atc ends after Assign.", effects=_AGREED)
    local_steps: int = key(200, "A client's optimizer steps in each of those.", check=at_least(1), effects=_AGREED)
    eval_rounds: int = key(1, "Evaluate after every so many of those rounds, and after the last.", check=at_least(1))
    save_rounds: int = key(
        1,
        "In one process: store the run after every so many rounds, and at each stage's end. A resumed run repeats the "
        "rounds since then, and a client that is left out of a round goes back to its private state of then.",
        check=at_least(1),
    )
    private: list[str] | None = key(
        None,
        "On the clients' own tasks, a parameter whose name holds one of these texts is not sent, compared or "
        "overwritten. Names begin with encoder.embeddings, encoder.encoder.layers, encoder.pooler, classifier, "
        "decoder, mlm_head or contrast_head. By default classifier, encoder.pooler, decoder and, with atc, "
        "contrast_head; with share_heads, none. Only share_heads lets the classifier go.",
        methods=_SHARING,
    )
    share_heads: bool = key(
        False,
        "Also average the pooler, the classifier and the decoder, so that a group trains one whole model. Its clients "
        "must have the same task and labels.",
        effects=_AGREED,
        methods=_FEDAVG,
    )
    baseline: str | None = key(
        None,
        "The output_dir of a finished run with method=isolated, on the same model and rows. The results and the "
        "report then show each client's gain over it.",
        methods=_SHARING,
    )
    assign_rounds: int = key(
        200,
        "Rounds of Assign, in which all clients train one drawn task on their inputs, without labels.",
        check=at_least(1),
        effects=_AGREED,
        methods=_ATC,
    )
    assign_steps: int = key(
        50, "A client's optimizer steps in each of those.", check=at_least(1), effects=_AGREED, methods=_ATC
    )
    assign_tasks: list[str] = key(
        list(ASSIGN_TASKS),
        "What Assign draws from: mlm predicts 15% of the tokens, and denoise restores a text whose sentences are "
        "shuffled and 30% of whose tokens are hidden in spans. Round 1 takes the first.",
        check=_check_assign_tasks,
        effects=_AGREED,
        methods=_ATC,
    )
    assign_clusters: int = key(
        1,
        "How many clusters Assign sorts the clients into each round, by the cosine of their updates.",
        check=at_least(1),
        effects=_AGREED,
        methods=_ATC,
    )
    assign_private: list[str] = key(["classifier"], "As private, for Assign.", effects=_AGREED, methods=_ATC)
    atc_load_from: str | None = key(
        None, "Skip Assign, and start from that of this earlier output_dir. The clients' data may differ."
    )
    inside_weight: float = key(
        1.0,
        "An update from within a client's group counts this much, times the rows that it was trained on.",
        check=above(0),
        effects=_AGREED,
        methods=_ATC,
    )
    outside_weight: float = key(
        0.0, "The same for one from outside it.", check=at_least(0), effects=_AGREED, methods=_ATC
    )
    regroup_rounds: int | None = key(
        None,
        "Find each client's neighbours in only this many first rounds of Contrast, and then keep them. Once clients "
        "fit their rows, partners' updates no longer look alike. By default every round, as in the paper.",
        check=at_least(1),
        effects=_AGREED,
        methods=_ATC,
    )
    num_contrast: int = key(
        128,
        "The most rows of the synthetic set, for which each client sends the encoder states of as many first rows. It "
        "has no more than the smallest client.",
        check=at_least(1),
        effects=_AGREED,
        methods=_ATC,
    )
    contrast_length: int | None = key(
        None,
        "The most positions of each. By default the longest input's.",
        check=at_least(1),
        effects=_AGREED,
        methods=_ATC,
    )
    contrast_primary_weight: float = key(
        0.5, "The share of one drawn client in each synthetic row.", check=between(0, 1), effects=_AGREED, methods=_ATC
    )
    contrast_topk: int = key(
        100,
        "The most clients that count as positives (the nearest in the group) and as negatives (the farthest outside).",
        check=at_least(1),
        effects=_AGREED,
        methods=_ATC,
    )
    contrast_temperature: float = key(
        1.0, "Divides the cosines of the contrastive loss.", check=above(0), effects=_AGREED, methods=_ATC
    )
    contrast_weight: float = key(
        1.0,
        "Multiplies the contrastive loss. 0 leaves it out, and then no client sends encoder states.",
        check=at_least(0),
        effects=_AGREED,
        methods=_ATC,
    )

    def check_together(self) -> None:
        least_rounds = 0 if self.runs_assign else 1
        at_least(least_rounds)("rounds", self.rounds)
        if self.atc_load_from and self.method != "atc":
            raise UserError(f"atc_load_from is for method=atc, and the method is {self.method}. Remove it.")
        if self.baseline and not self.rounds:
            raise UserError("With rounds=0 there are no scores to compare with those of baseline. Remove one.")

    @property
    def shares_heads(self) -> bool:
        return self.method == "fedavg" and self.share_heads

    @property
    def has_contrastive_term(self) -> bool:
        return self.method == "atc" and self.contrast_weight > 0

    @property
    def runs_assign(self) -> bool:
        return self.method == "atc" and not self.atc_load_from

    def private_in(self, stage: str) -> list[str]:
        if stage == ASSIGN:
            return self.assign_private
        if self.private is None or self.method == "isolated":
            return [] if self.shares_heads else PRIVATE[self.method]
        return self.private

    def is_private(self, stage: str, name: str) -> bool:
        return any(part in name for part in self.private_in(stage))

    def parts(self, stage: str, task: str) -> list[str]:
        """What a model has beside its encoder and its classifier."""
        if self.method == "atc":
            return ["decoder", "mlm_head" if stage == ASSIGN else "contrast_head"]
        all_share_a_decoder = not self.shares_heads and not self.is_private(stage, "decoder.")
        return ["decoder"] if task == "seq2seq" or all_share_a_decoder else []

    def shares_classifier(self) -> bool:
        return any(not self.is_private(TUNE, name) for name in CLASSIFIER_PARAMETERS)

    def schedule(self, stage: str) -> tuple[int, int]:
        """The stage's rounds, and the steps of each."""
        if stage == ASSIGN:
            return self.assign_rounds, self.assign_steps
        return self.rounds, self.local_steps

    def is_stored(self, stage: str, round_number: int) -> bool:
        """On Flower every round is, since each request starts a new process."""
        rounds, _ = self.schedule(stage)
        return bool(self.listen or self.connect) or round_number % self.save_rounds == 0 or round_number == rounds

    def stage_name(self, stage: str) -> str:
        if stage == ASSIGN:
            return stage
        return "contrast" if self.method == "atc" else self.method

    def seed_for(self, *words: str) -> int:
        """A seed for each purpose and client, which does not depend on who else takes part."""
        sequence = np.random.SeedSequence([self.seed, *(zlib.crc32(word.encode()) for word in words)])
        return int(sequence.generate_state(1)[0] >> 1)

    def agreed(self, client: ClientSettings) -> dict[str, object]:
        """What shapes this client's training: the same on both machines, and before and after an interruption."""
        values: dict[str, object] = {}
        for name, declared in keys_with(self, Effect.REFUSES_RESUME).items():
            if declared.serves_method(self.method):
                values[name] = getattr(self, name)
        values["private"] = self.private_in(TUNE)
        values["atc_load_from"] = "set" if self.atc_load_from else None
        for name, declared in keys_of(client).items():
            if Effect.CLIENT_LOCAL not in declared.effects:
                values[name] = getattr(client, name)
        values["method"] = self._with_options(self.method, self, _METHOD_OPTIONS)
        values["task"] = self._with_options(client.task, client, _TASK_OPTIONS)
        names = [name for name in values if name not in (*_METHOD_OPTIONS, *_TASK_OPTIONS)]
        return {name: "unset" if values[name] is None else values[name] for name in names}

    def _with_options(self, text: str, settings: Settings, names: Iterable[str]) -> str:
        """As "fedavg with share_heads=True"."""
        keys = keys_of(settings)
        in_use = [name for name in names if settings.is_set(name) and keys[name].serves_method(self.method)]
        return " with ".join([text, *(f"{name}={getattr(settings, name)}" for name in in_use)])


def federated_key_groups() -> list[KeyGroup]:
    return [
        KeyGroup("Keys of the run", own_keys(RunSettings)),
        KeyGroup("Keys of the network", own_keys(NetworkSettings)),
        KeyGroup("Keys of a client", own_keys(ClientSettings)),
    ]
