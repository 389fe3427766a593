"""What a client does with its model for each request.

A request names `last`, the round of the client's last update that the server took. The client starts from its state
after that round, so a late or rejected update, and a round that the server did not finish, leave no trace.
"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paddle_trainers.callbacks.run_log import scores_of
from paddle_trainers.checkpoint import contents, folder, manifest
from paddle_trainers.config.federated import ASSIGN, TASKS_OF, TUNE
from paddle_trainers.data.batching.batches import Collator, padded
from paddle_trainers.data.batching.plan import chunks
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.errors import UserError
from paddle_trainers.federated import stored
from paddle_trainers.federated.client.line_files import write_line_files
from paddle_trainers.federated.losses import Contrast
from paddle_trainers.federated.messages import Arrays, Message, Rejected, as_part, check_arrays
from paddle_trainers.federated.model import ATCModel
from paddle_trainers.federated.trainer import ATCTrainer
from paddle_trainers.framework import paddle
from paddle_trainers.models.weights import write_weights
from paddle_trainers.trainers.arguments import FinetuneArguments

if TYPE_CHECKING:
    from paddle_trainers.federated.client.handler import Client

_TRAINER_KEYS = (
    *("task", "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("learning_rate", "weight_decay", "warmup_ratio", "max_grad_norm"),
)
_PRIVATE = "private"


class LocalWork:
    def __init__(self, client: "Client") -> None:
        self.client, self.run, self.settings = client, client.run, client.settings
        self._held: tuple[str, int] | None = None  # the stage and the round that `trainer` stands after

    def _arguments(self, stage: str) -> FinetuneArguments:
        own, (rounds, steps) = asdict(self.settings), self.run.schedule(stage)
        names = [*_TRAINER_KEYS, *(name for name, tasks in TASKS_OF.items() if own["task"] in tasks)]
        given = {name: own[name] for name in names if own[name] is not None}
        if own["task"] == "seq2seq":
            given = {"predict_with_generate": True, "length_penalty": 2.0 if own["num_beams"] > 1 else 1.0, **given}
        given |= {"max_steps": steps, "decay_steps": rounds * steps, "threads": self.run.threads}
        given |= {"save_strategy": "no", "logging_strategy": "no", "report_to": ["none"], "disable_tqdm": False}
        seed = self.run.seed_for(stage, self.client.name)
        return FinetuneArguments(output_dir=str(self.client.folder), seed=seed, **given)

    def _model(self, stage: str, request: Message) -> ATCModel:
        run, parts = self.run, self.run.parts(stage, self.settings.task)
        model = ATCModel(
            run.model_name_or_path, self.client.data.head, parts=parts, layers=run.encoder_layers, seed=run.seed
        )
        if model.base_digest != request.values["model"]:
            raise Rejected("its model_name_or_path has other weights than the server's")
        return model

    def _state(self, stage: str, number: int, root: Path | None = None) -> Path:
        path = manifest.checkpoint_folder((root or self.client.folder) / stage, number)
        if not path.is_dir():
            raise UserError(f"Its stored state {path} is missing. Restore it, or start the run anew.")
        manifest.verify(path)
        return path

    def _trainer(self, request: Message) -> ATCTrainer:
        """With the private parameters and the optimizer as they were after round `last`."""
        stage, last = ASSIGN if request.values["stage"] == ASSIGN else TUNE, int(request.values["last"])
        if self._held == (stage, last):
            return self.trainer
        model, arguments, rows = self._model(stage, request), self._arguments(stage), self.client.data.datasets["train"]
        self.trainer: ATCTrainer = ATCTrainer(model, self.client.vocabulary, args=arguments, train_dataset=rows)
        for callback in (self.trainer.benchmark, self.trainer.run_log):  # the server keeps the log, by round
            self.trainer.remove_callback(callback)
        self.trainer.create_optimizer_and_scheduler(arguments.max_steps)
        if last or (stage == TUNE and self.run.method == "atc"):
            model.take(stored.read_arrays(state := self._state(stage, last), _PRIVATE))
            if last:
                contents.load_optimizer(model, self.trainer.optimizer, state)
        self._held = stage, last
        return self.trainer

    def _load_shared(self, model: ATCModel, request: Message, prefixes: tuple[str, ...] = ("",)) -> Arrays:
        stage, weights = request.values["stage"], request.part("weights")
        own = {name: x.shape for name, x in model.arrays().items() if not self.run.is_private(stage, name)}
        check_arrays(weights, {name: shape for name, shape in own.items() if name.startswith(prefixes)})
        model.take(weights)
        return weights

    def _store(self, stage: str, number: int, last: int, private: Arrays, trainer: ATCTrainer | None = None) -> None:
        def write(target: Path) -> None:
            write_weights(stored.array_file(target, _PRIVATE), private)
            if trainer:
                contents.save_optimizer(trainer.model, trainer.optimizer, target, 0)

        client = self.client
        kept = [manifest.checkpoint_folder(client.folder / stage, step) for step in (number, last)]
        with folder.exclusive(kept[0].parent):
            folder.publish_checkpoint(kept[0], write, {"step": number, "run": client.identity})
            for path in set(client.stored()) - set(kept):
                if path.parent.name == stage or manifest.read_manifest(path)["run"] != client.identity:
                    folder.discard(path)

    def _synthetic(self, request: Message) -> Arrays:
        """The server sends it until it has taken an update, and no more."""
        if arrays := request.part("synthetic"):
            stored.publish(self.client.folder / "synthetic", {"synthetic": arrays}, {}, self.client.identity)
            return arrays
        manifest.verify(self.client.folder / "synthetic")
        return stored.read_arrays(self.client.folder / "synthetic", "synthetic")

    def train(self, request: Message) -> Message:
        trainer, values, contrast = self._trainer(request), request.values, None
        stage, number, received = values["stage"], int(values["round"]), self._load_shared(trainer.model, request)
        if stage == TUNE and self.run.method == "atc":
            synthetic, peers = self._synthetic(request), request.part("peers")
            if peers:
                contrast = Contrast(**synthetic, **peers, temperature=self.run.contrast_temperature)
        self._held = None
        figures = trainer.train_round(number, values["task"] if stage == ASSIGN else None, contrast)
        trainer.run_log.path.unlink(missing_ok=True)
        now = trainer.model.arrays()
        self._store(stage, number, values["last"], {k: x for k, x in now.items() if k not in received}, trainer)
        self._held = stage, number
        deltas = {name: now[name] - array for name, array in received.items()}
        return Message({"examples": figures.pop("examples"), "scores": figures}, as_part("delta", deltas))

    @paddle.no_grad()
    def hand_over(self, request: Message) -> Message:
        """Keeps what Contrast takes from the Assign model, and encodes the first rows with it."""
        model, values, self._held = self._model(ASSIGN, request), request.values, None
        received = self._load_shared(model, request)
        kept = {name: x for name, x in model.arrays().items() if not name.startswith(("classifier", "mlm_head"))}
        if values["last"] and (own := kept.keys() - received.keys()):
            root = Path(self.run.atc_load_from or self.run.output_dir) / "clients" / self.client.name
            earlier = stored.read_arrays(self._state(ASSIGN, int(values["last"]), root), _PRIVATE)
            model.take({name: earlier[name] for name in own})
        self._store(TUNE, 0, 0, {k: x for k, x in model.arrays().items() if k in kept and self.run.is_private(TUNE, k)})
        states = []
        for numbers in chunks(
            range(min(values["rows"], self.run.num_contrast)), self.settings.per_device_eval_batch_size
        ):
            rows = self._inputs(numbers)
            states += [part[: self.run.contrast_length] for part in rows.by_sequence(model.encode(rows).numpy())]
        if not states:
            return Message()
        length = max(map(len, states))
        return Message({}, {"states": np.stack([np.pad(part, [(0, length - len(part)), (0, 0)]) for part in states])})

    def _inputs(self, numbers: list[int]) -> Sequences:
        rows = [self.client.data.datasets["train"][number] for number in numbers]
        batch = Collator(0)([{"input_ids": row["input_ids"]} for row in rows])
        types = (
            {"token_type_ids": padded([row["token_type_ids"] for row in rows], 0)}
            if "token_type_ids" in rows[0]
            else {}
        )
        return Sequences.of(batch | types, None)

    @paddle.no_grad()
    def prepare(self, request: Message) -> Message:
        model, synthetic = self._trainer(request).model, self._synthetic(request)
        self._load_shared(model, request, ("decoder.", "contrast_head."))
        model.eval()
        batches = chunks(range(len(synthetic["tokens"])), self.settings.per_device_eval_batch_size)
        vectors = [model.represent(synthetic["states"][rows], synthetic["tokens"][rows]).numpy() for rows in batches]
        return Message({}, {"vectors": np.concatenate(vectors)})

    def evaluate(self, request: Message) -> Message:
        """The closing one also predicts the test split, and writes the model and the line files."""
        trainer, client, closing = self._trainer(request), self.client, request.values.get("closing")
        self._load_shared(trainer.model, request)
        splits = {"eval": "dev", **({"test": "test"} if closing and self.settings.do_predict else {})}
        scores: dict[str, Any] = {}
        for prefix, split in splits.items():
            scores |= scores_of(trainer.evaluate(client.data.datasets[split], metric_key_prefix=prefix))
            if f"{prefix}_f1" in scores:
                scores[f"{prefix}_em_f1_mean"] = (scores[f"{prefix}_exact_match"] + scores[f"{prefix}_f1"]) / 2
        if closing:
            write_line_files(trainer.record_file(prefix), Path(self.run.output_dir), client.name)
            folder.publish_result(client.folder / "model", self._write_model, {"step": 0, "run": client.identity})
        return Message({"scores": scores})

    def _write_model(self, target: Path) -> None:
        codec = self.client.vocabulary.codec
        codec.kept_settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        codec.save_pretrained(target)
        self.trainer.model.save(target)
