"""What a client does with its model for each request.

A request names `last`, the round of the client's last update that the server took. The client starts from its state
after that round, so a late or rejected update, and a round that the server did not finish, leave no trace.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_trainers.callbacks.run_log import scores_of
from paddle_trainers.checkpoint import folder
from paddle_trainers.config.federated import ASSIGN, TUNE
from paddle_trainers.data.batching.batches import Collator, padded
from paddle_trainers.data.batching.plan import chunks
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.federated import stored
from paddle_trainers.federated.client import checkpoints
from paddle_trainers.federated.client.arguments import trainer_arguments
from paddle_trainers.federated.client.line_files import write_line_files
from paddle_trainers.federated.client.site import ClientSite
from paddle_trainers.federated.losses import Contrast
from paddle_trainers.federated.messages import (
    PREPARE_PREFIXES,
    Arrays,
    Message,
    Rejected,
    RequestValues,
    Scores,
    as_group,
    check_arrays,
)
from paddle_trainers.federated.model import ATCModel
from paddle_trainers.federated.trainer import ATCTrainer
from paddle_trainers.framework import paddle

_ASSIGN_ONLY = ("classifier", "mlm_head")  # Contrast starts with a new classifier, and has no MLM head


class _ReadyTrainer(NamedTuple):
    """A trainer whose private parameters and optimizer are those after this round."""

    stage: str
    round: int
    trainer: ATCTrainer
    stored_round: int  # the latest with a checkpoint, to which the server may go back


class ClientWorker:
    def __init__(self, site: ClientSite) -> None:
        self.site = site
        self.run = site.run
        self._ready: _ReadyTrainer | None = None  # spares reading a checkpoint while the process lives

    def answer(self, values: RequestValues, request: Message) -> Message:
        actions = {"train": self.train, "hand_over": self.hand_over, "prepare": self.prepare, "evaluate": self.evaluate}
        return actions[values.action](values, request)

    def train(self, values: RequestValues, request: Message) -> Message:
        """Trains one round, and replies with the change of each shared parameter."""
        ready = self._ready_trainer(values)
        trainer = ready.trainer
        received = self._load_shared(trainer.model, values, request)
        contrast = self._contrast(request) if values.stage == TUNE and self.run.has_contrastive_term else None
        task = values.task if values.stage == ASSIGN else None

        self._ready = None
        scores = trainer.train_round(values.round, task, contrast)
        trainer.run_log.path.unlink(missing_ok=True)
        trained = trainer.model.views()
        stored_round = ready.stored_round
        if self.run.is_stored(values.stage, values.round):
            private = {name: array for name, array in trained.items() if name not in received}
            checkpoints.save(self.site, values.stage, values.round, private, keep_round=stored_round, trainer=trainer)
            stored_round = values.round
        self._ready = _ReadyTrainer(values.stage, values.round, trainer, stored_round)

        examples = scores.pop("examples")
        delta = {name: trained[name] - array for name, array in received.items()}
        return Message({"examples": examples, "scores": scores}, as_group("delta", delta))

    @paddle.no_grad()
    def hand_over(self, values: RequestValues, request: Message) -> Message:
        """Keeps what Contrast takes from the Assign model, and encodes the first rows with it."""
        model = self._build_model(ASSIGN, values)
        self._ready = None
        received = self._load_shared(model, values, request)
        carried_over = [name for name in model.views() if not name.startswith(_ASSIGN_ONLY)]
        trained_alone = [name for name in carried_over if name not in received]
        if values.last and trained_alone:
            assign_folder = Path(self.run.atc_load_from or self.run.output_dir) / "clients" / self.site.name
            earlier = checkpoints.read_private(checkpoints.find_checkpoint(assign_folder, ASSIGN, values.last))
            model.load_arrays({name: earlier[name] for name in trained_alone})

        arrays = model.views()
        private = {name: arrays[name] for name in carried_over if self.run.is_private(TUNE, name)}
        checkpoints.save(self.site, TUNE, 0, private, keep_round=0, trainer=None)

        count = min(values.rows or 0, self.run.num_contrast) if self.run.has_contrastive_term else 0
        if count < 1:
            return Message()
        return Message(arrays={"states": self._encode_first_rows(model, count)})

    @paddle.no_grad()
    def prepare(self, values: RequestValues, request: Message) -> Message:
        """Replies with the client's vector of each synthetic row, which its peers contrast with their own."""
        trainer = self._ready_trainer(values).trainer
        synthetic = self._synthetic_set(request)
        self._load_shared(trainer.model, values, request, PREPARE_PREFIXES)
        trainer.model.eval()
        vectors = []
        for rows in chunks(range(len(synthetic["tokens"])), self.site.settings.per_device_eval_batch_size):
            vectors.append(trainer.represent(synthetic["states"][rows], synthetic["tokens"][rows]).numpy())
        return Message(arrays={"vectors": np.concatenate(vectors)})

    def evaluate(self, values: RequestValues, request: Message) -> Message:
        """The closing one also predicts the test split, and writes the model and the line files."""
        trainer = self._ready_trainer(values).trainer
        self._load_shared(trainer.model, values, request)
        scores = self._score(trainer, "dev", "eval")
        predicts = values.closing and self.site.settings.do_predict
        if predicts:
            scores |= self._score(trainer, "test", "test")
        if values.closing:
            records = trainer.record_file("test" if predicts else "eval")
            write_line_files(records, Path(self.run.output_dir), self.site.name)
            self._publish_model(trainer.model)
        return Message({"scores": scores})

    def _build_model(self, stage: str, values: RequestValues) -> ATCModel:
        model = ATCModel(
            self.run.model_name_or_path,
            self.site.data.head,
            parts=self.run.parts(stage, self.site.settings.task),
            layers=self.run.encoder_layers,
            seed=self.run.seed,
            copy_cross_attention=self.run.copy_cross_attention,
        )
        if model.base_digest != values.model:
            raise Rejected("its model_name_or_path has other weights than the server's")
        return model

    def _ready_trainer(self, values: RequestValues) -> _ReadyTrainer:
        """With the private parameters and the optimizer as they were after round `last`."""
        stage = ASSIGN if values.stage == ASSIGN else TUNE
        if self._ready and self._ready.stage == stage and self._ready.round == values.last:
            return self._ready
        self._ready = None
        model = self._build_model(stage, values)
        args = trainer_arguments(self.site, stage)
        trainer = ATCTrainer(model, self.site.vocabulary, args=args, train_dataset=self.site.data.datasets["train"])
        for callback in (trainer.benchmark, trainer.run_log):  # the server keeps the log, by round
            trainer.remove_callback(callback)
        trainer.create_optimizer_and_scheduler(args.max_steps)
        follows_assign = stage == TUNE and self.run.method == "atc"
        if values.last or follows_assign:
            checkpoints.restore(self.site, stage, values.last, trainer)
        self._ready = _ReadyTrainer(stage, values.last, trainer, stored_round=values.last)
        return self._ready

    def _load_shared(
        self, model: ATCModel, values: RequestValues, request: Message, prefixes: tuple[str, ...] = ("",)
    ) -> Arrays:
        """Loads and returns the request's weights, which must be all shared parameters with these prefixes."""
        shapes = {
            name: tuple(parameter.shape)
            for name, parameter in model.named_parameters()
            if name.startswith(prefixes) and not self.run.is_private(values.stage, name)
        }
        weights = request.group("weights")
        check_arrays(weights, shapes)
        model.load_arrays(weights)
        return weights

    def _synthetic_set(self, request: Message) -> Arrays:
        """The server sends it until it has taken an update, and no more."""
        synthetic = request.group("synthetic")
        if not synthetic:
            return stored.read_synthetic_set(self.site.folder)
        stored.write_synthetic_set(self.site.folder, synthetic, self.site.identity)
        return synthetic

    def _contrast(self, request: Message) -> Contrast | None:
        synthetic = self._synthetic_set(request)  # stores it, even in a round without peers
        peers = request.group("peers")
        if not peers:
            return None
        return Contrast(
            states=synthetic["states"],
            tokens=synthetic["tokens"],
            positives=peers["positives"],
            negatives=peers["negatives"],
            temperature=self.run.contrast_temperature,
            weight=self.run.contrast_weight,
        )

    def _encode_first_rows(self, model: ATCModel, count: int) -> np.ndarray:
        """The encoder's states [count, length, width], cut to contrast_length and padded with zeros."""
        states = []
        for numbers in chunks(range(count), self.site.settings.per_device_eval_batch_size):
            rows = self._train_inputs(numbers)
            for row_states in rows.by_sequence(model.encode(rows).numpy()):
                states.append(row_states[: self.run.contrast_length])
        length = max(map(len, states))
        return np.stack([np.pad(row_states, [(0, length - len(row_states)), (0, 0)]) for row_states in states])

    def _train_inputs(self, numbers: list[int]) -> Sequences:
        rows = [self.site.data.datasets["train"][number] for number in numbers]
        batch = Collator(0)([{"input_ids": row["input_ids"]} for row in rows])
        if "token_type_ids" in rows[0]:
            batch["token_type_ids"] = padded([row["token_type_ids"] for row in rows], 0)
        return Sequences.of(batch, None)

    def _score(self, trainer: ATCTrainer, split: str, prefix: str) -> Scores:
        scores = scores_of(trainer.evaluate(self.site.data.datasets[split], metric_key_prefix=prefix))
        if f"{prefix}_f1" in scores:
            scores[f"{prefix}_em_f1_mean"] = (scores[f"{prefix}_exact_match"] + scores[f"{prefix}_f1"]) / 2
        return scores

    def _publish_model(self, model: ATCModel) -> None:
        def write(target: Path) -> None:
            tokenizer = self.site.vocabulary.tokenizer
            tokenizer.kept_settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
            tokenizer.save_pretrained(target)
            model.save(target)

        folder.publish_result(self.site.folder / "model", write, {"step": 0, "run": self.site.identity})
