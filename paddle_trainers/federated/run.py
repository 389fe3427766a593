"""A whole federated run, over any transport: check, resume, both stages, results."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from paddle_trainers.checkpoint import folder, manifest
from paddle_trainers.config.federated import ASSIGN, TUNE
from paddle_trainers.console import printable, progress, say
from paddle_trainers.data.io.cache import digest
from paddle_trainers.errors import UserError
from paddle_trainers.federated import report, stored
from paddle_trainers.federated.client.handler import Client
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import PROTOCOL, InProcess, Message, Transport
from paddle_trainers.federated.vocabulary import Vocabulary
from paddle_trainers.parallel import process
from paddle_trainers.storage import remove

_FROM_ASSIGN = ("model_starting_weights", "tokenizer", "encoder_layers", "assign_private")


def run_in_process(federation: Federation) -> None:
    Run(federation, InProcess({name: Client(federation, name).handle for name in federation.clients})).run()


class Run:
    def __init__(self, federation: Federation, transport: Transport) -> None:
        self.federation, self.settings, self.transport = federation, federation.run, transport
        self.output_dir = Path(self.settings.output_dir)
        self.assigned = Path(self.settings.atc_load_from or self.output_dir) / ASSIGN
        self.identity: dict[str, Any] = {"clients": list(federation.clients)}

    def run(self) -> None:
        settings = self.settings
        if settings.atc_load_from and not (self.assigned / stored.STATE_FILE).is_file():
            raise UserError(f"{settings.atc_load_from} holds no finished Assign stage. Check atc_load_from.")
        with folder.exclusive(self.output_dir):
            checkpoint = None if settings.overwrite_output_dir else manifest.newest_whole_checkpoint(self.output_dir)
            self._meet_clients(checkpoint)

            from paddle_trainers.federated.server.rounds import Server
            from paddle_trainers.federated.server.start import Start

            process.use_threads(settings.threads)
            self.server = Server(self.federation, self.transport, Start(settings), self.assigned)
            self.identity["model_starting_weights"] = self.server.start.model.base_digest
            if settings.atc_load_from:
                self._check_earlier_assign()
            self._resume(checkpoint) if checkpoint else self._clear()
            if settings.runs_assign:
                self._assign()
            if settings.rounds:
                self._tune()
            report.write_results(self.federation, self.server.state.history)

    def _meet_clients(self, checkpoint: Path | None) -> None:
        """Has each client check its data. A resumed run knows them already, and can go on without some."""
        if checkpoint:
            stored.read_state(checkpoint)
            self.identity = {**manifest.read_manifest(checkpoint)["run"], **self.identity}
        self.identity["tokenizer"] = Vocabulary.of(self.settings.model_name_or_path).codec.fingerprint[:16]
        replies = self.transport.greet(Message({"protocol": PROTOCOL, "action": "describe"}))
        for name, client in self.federation.clients.items():
            agreed, reply = self.settings.agreed(client), replies[name]
            self.identity |= {key if hasattr(self.settings, key) else f"{name}.{key}": x for key, x in agreed.items()}
            if isinstance(reply, str):
                if not checkpoint:
                    raise UserError(f"The run cannot start without client {name}, and {reply}.")
                continue
            theirs, rows = reply.values.get("identity"), reply.values.get("train_rows")
            if not isinstance(theirs, dict) or type(rows) is not int or rows < 1:
                raise UserError(f"Client {name} did not describe itself. Install the same paddle-trainers there.")
            theirs["tokenizer"] = reply.values.get("tokenizer")
            for key, own in {**agreed, "tokenizer": self.identity["tokenizer"]}.items():
                if theirs.get(key) != own:
                    found = printable(repr(theirs.get(key))[:200])
                    raise UserError(f"Client {name} has {key}={found}, and the server {own!r}. Give both the same.")
            self.identity |= {f"{name}.train_rows": rows, f"{name}.train_data": str(theirs.get("train_data"))[:16]}

    def _check_earlier_assign(self) -> None:
        earlier = manifest.verify(self.assigned)
        changed = stored.differences(self.assigned, {key: self.identity[key] for key in _FROM_ASSIGN})
        changed += [
            f"it has no client {name}" for name in self.federation.clients if name not in earlier["run"]["clients"]
        ]
        if changed:
            raise UserError(
                f"The Assign run in {self.assigned} does not fit: {'; '.join(changed)}. Check atc_load_from."
            )
        self.identity["assign_run"] = digest(earlier["files"])[:16]

    def _clear(self) -> None:
        results = self.output_dir / "all_results.json"
        if results.exists() and not self.settings.overwrite_output_dir:
            raise UserError(
                f"{self.output_dir} holds the result of another run. Choose another output_dir, or set "
                "overwrite_output_dir to replace it."
            )
        for step in manifest.checkpoint_steps(self.output_dir):
            folder.discard(manifest.checkpoint_folder(self.output_dir, step))
        for path in (self.output_dir / ASSIGN, self.output_dir / "synthetic"):
            if (path / stored.STATE_FILE).exists():
                folder.discard(path)
        remove(results)

    def _resume(self, checkpoint: Path) -> None:
        if changed := stored.differences(checkpoint, self.identity):
            raise UserError(
                f"{checkpoint} belongs to another run: {'; '.join(changed)}. Restore what changed, choose another "
                "output_dir, or set overwrite_output_dir to start anew."
            )
        say(f"Resuming from {checkpoint}.")
        vars(self.server.state).update(stored.read_state(checkpoint))
        self.server.models = {name: stored.read_arrays(checkpoint, name) for name in self.federation.clients}

    def _done(self, stage: str) -> int:
        return sum(record["stage"] == self.settings.stage_name(stage) for record in self.server.state.history)

    def _store(self) -> None:
        state, step = self.server.state, len(self.server.state.history)
        place = manifest.checkpoint_folder(self.output_dir, step)
        stored.publish(place, self.server.models, asdict(state), self.identity, step)
        folder.rotate(self.output_dir, 1, step, None)

    def _rounds(self, stage: str) -> Iterator[int]:
        """Yields the number of each round that is left, and stores it once the caller has run it."""
        server, done, total = self.server, self._done(stage), self.settings.schedule(stage)[0]
        with progress(self.settings.stage_name(stage), total, "round", initial=done) as bar:
            for number in range(done + 1, total + 1):
                started = time.perf_counter()
                server.open_round(stage, number)
                yield number
                server.state.history.append(server.record)
                self._store()
                report.write_progress(self.federation, server.state.history)
                say(report.round_lines(server.record, total, time.perf_counter() - started))
                bar.update()

    def _assign(self) -> None:
        server = self.server
        if not self._done(ASSIGN):
            server.models = dict.fromkeys(self.federation.clients, server.start.shared(ASSIGN))
        for number in self._rounds(ASSIGN):
            server.assign_round(number)
        if not self._done(TUNE):
            stored.publish(self.assigned, server.models, {"last": server.state.last[ASSIGN]}, self.identity)

    def _tune(self) -> None:
        settings, server, names = self.settings, self.server, self.federation.clients
        contrasts, synthetic = settings.method == "atc", self.output_dir / "synthetic"
        if not self._done(TUNE):
            server.models = dict.fromkeys(names, start := server.start.shared(TUNE))
            for name in names if contrasts else ():
                assigned = stored.read_arrays(self.assigned, name)
                server.models[name] = {key: assigned.get(key, array) for key, array in start.items()}
        elif contrasts:
            manifest.verify(synthetic)
            server.synthetic = stored.read_arrays(synthetic, "synthetic")
        if contrasts:
            server.state.last[ASSIGN] = stored.read_state(self.assigned)["last"]
        for number in self._rounds(TUNE):
            if contrasts:
                rows = min(settings.num_contrast, *(self.identity[f"{name}.train_rows"] for name in names))
                server.hand_over(rows if number == 1 else 0)
            if contrasts and number == 1:
                stored.publish(synthetic, {"synthetic": server.synthetic}, {}, self.identity)
            server.tune_round()
            if number % settings.eval_rounds == 0 and number < settings.rounds:
                server.evaluate(closing=False)
        server.record = server.state.history[-1]
        server.evaluate(closing=True)
