"""A whole federated run, over any transport: check, resume, both stages, results."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from paddle_trainers import run_files
from paddle_trainers.checkpoint import folder, manifest
from paddle_trainers.checkpoint.run_folder import CHOOSE_OR_OVERWRITE, Claim, RunFolder
from paddle_trainers.config.federated import ASSIGN, TUNE, RunSettings
from paddle_trainers.console import progress, say
from paddle_trainers.errors import UserError
from paddle_trainers.federated import stored
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import Arrays, Transport
from paddle_trainers.federated.server.baseline import Baseline, client_setups
from paddle_trainers.federated.server.identity import check_earlier_assign, meet_clients
from paddle_trainers.federated.server.results import ResultFiles, round_lines
from paddle_trainers.federated.server.rounds import Server
from paddle_trainers.federated.server.state import RoundRecord, ServerState
from paddle_trainers.models.hub import model_folder
from paddle_trainers.parallel import process
from paddle_trainers.storage import discard, write_text


def run_federation(federation: Federation, transport: Transport) -> None:
    run = federation.run
    output_dir = Path(run.output_dir)
    if run.atc_load_from and not stored.has_state(_assign_folder(run)):
        raise UserError(f"{run.atc_load_from} holds no finished Assign stage. Check atc_load_from.")
    baseline = Baseline.of(federation)
    _check_inputs(federation)
    with folder.exclusive(output_dir):
        checkpoint = None if run.overwrite_output_dir else manifest.newest_whole_checkpoint(output_dir)
        identity, descriptions = meet_clients(federation, transport, checkpoint)

        # Paddle is imported only now that all data has been checked.
        from paddle_trainers.federated.server.starting_model import StartingModel

        process.use_threads(run.threads)
        server = Server(federation, transport, StartingModel(run))
        identity["model_starting_weights"] = server.start.description
        if run.atc_load_from:
            identity["assign_run"] = check_earlier_assign(_assign_folder(run), identity)
        setups = client_setups(federation, identity, descriptions)
        results = ResultFiles(federation, setups, baseline.comparable_with(setups) if baseline else {})

        stages = FederatedStages(federation, server, identity, results)
        if checkpoint:
            stages.resume(checkpoint)
        else:
            _clear_output_dir(run)
        if run.runs_assign:
            stages.assign()
        if run.rounds:
            stages.tune()
        results.write_final(server.state.history)


def _assign_folder(run: RunSettings) -> Path:
    """Where the Assign stage's final models are."""
    return Path(run.atc_load_from or run.output_dir) / ASSIGN


def _check_inputs(federation: Federation) -> None:
    run = federation.run
    run_folder = RunFolder(Path(run.output_dir))
    model = model_folder(run.model_name_or_path, weights=False)
    run_folder.protect("the model", model)
    for name in federation.clients:
        RunFolder(run_folder.path / "clients" / name / "model").protect("the model", model)
    if not run.overwrite_output_dir:
        line_files = [f"{kind}/{name}.txt" for kind in stored.LINE_FILE_FOLDERS for name in federation.clients]
        run_folder.protect_users_files(
            run_files.OUTPUTS if run_folder.is_federated() else (*run_files.OUTPUTS, *line_files)
        )


def _clear_output_dir(run: RunSettings) -> None:
    run_folder = RunFolder(Path(run.output_dir))
    if run_folder.holds_work() and not run.overwrite_output_dir:
        raise UserError(f"{run_folder.path} holds the result of another run. {CHOOSE_OR_OVERWRITE}")
    run_folder.make_way(Claim(None, deletes=True, clears_outputs=True))
    for path in (run_folder.path / ASSIGN, run_folder.path / stored.SYNTHETIC):
        if stored.has_state(path):
            discard(path)
    write_text(run_folder.path / run_files.LOG_FILE, "")


class FederatedStages:
    """Takes the server through the rounds that are left of each stage, and stores it between them."""

    def __init__(self, federation: Federation, server: Server, identity: stored.Identity, results: ResultFiles) -> None:
        self.federation = federation
        self.run = federation.run
        self.server = server
        self.identity = identity
        self.results = results
        self.output_dir = Path(self.run.output_dir)
        self.assign_folder = _assign_folder(self.run)

    def resume(self, checkpoint: Path) -> None:
        stored.require_same_run(checkpoint, self.identity)
        say(f"Resuming from {checkpoint}.")
        self.server.state = ServerState.from_json(stored.read_state(checkpoint))
        self.server.models = {name: stored.read_arrays(checkpoint, name) for name in self.federation.clients}

    def assign(self) -> None:
        server = self.server
        if not self._rounds_done(ASSIGN):
            server.models = self._starting_models(ASSIGN)
        self._run_rounds(ASSIGN, server.assign_round)
        if not self._rounds_done(TUNE):
            stored.publish(self.assign_folder, server.models, {"last": server.state.last[ASSIGN]}, self.identity)

    def tune(self) -> None:
        """The rounds on the clients' own tasks. Under ATC this is Contrast."""
        server = self.server
        if not self._rounds_done(TUNE):
            server.models = self._starting_models(TUNE)
        if self.run.method == "atc":
            self._load_for_contrast()
        self._run_rounds(TUNE, self._tune_round)
        server.evaluate(server.state.history[-1], closing=True)

    def _starting_models(self, stage: str) -> dict[str, Arrays]:
        shared = cache(self.server.start.shared)  # clients that start alike hold one copy
        clients = self.federation.clients
        return {name: shared(stage, clients[name].task, self.identity.get(f"{name}.outputs")) for name in clients}

    def _load_for_contrast(self) -> None:
        server = self.server
        if not self._rounds_done(TUNE):
            for name in self.federation.clients:
                assigned = stored.read_arrays(self.assign_folder, name)
                server.models[name] = {key: assigned.get(key, array) for key, array in server.models[name].items()}
        elif self.run.has_contrastive_term:
            server.synthetic = stored.read_synthetic_set(self.output_dir)
        server.state.last[ASSIGN] = stored.read_state(self.assign_folder)["last"]

    def _tune_round(self, record: RoundRecord) -> None:
        server = self.server
        if self.run.has_contrastive_term and record.round == 1:
            fewest_rows = min(self.identity[f"{name}.train_rows"] for name in self.federation.clients)
            server.hand_over(record, self.assign_folder, rows=min(self.run.num_contrast, fewest_rows))
            stored.write_synthetic_set(self.output_dir, server.synthetic, self.identity)
        elif self.run.method == "atc":
            server.hand_over(record, self.assign_folder, rows=0)  # to any client that has missed it so far
        server.tune_round(record)
        if record.round % self.run.eval_rounds == 0 and record.round < self.run.rounds:
            server.evaluate(record, closing=False)

    def _rounds_done(self, stage: str) -> int:
        return sum(record.stage == self.run.stage_name(stage) for record in self.server.state.history)

    def _run_rounds(self, stage: str, run_round: Callable[[RoundRecord], None]) -> None:
        history = self.server.state.history
        done = self._rounds_done(stage)
        total, _ = self.run.schedule(stage)
        stored_last = dict(self.server.state.last[stage])
        with progress(self.run.stage_name(stage), total, "round", initial=done) as bar:
            for number in range(done + 1, total + 1):
                started = time.perf_counter()
                record = RoundRecord(
                    self.run.stage_name(stage),
                    number,
                    bytes_sent=dict.fromkeys(self.federation.clients, 0),
                    bytes_received=dict.fromkeys(self.federation.clients, 0),
                )
                run_round(record)
                history.append(record)
                self._send_back_absent_clients(stage, record, stored_last)
                if self.run.is_stored(stage, number):
                    self._save_checkpoint()
                    stored_last = dict(self.server.state.last[stage])
                self.results.write_progress(history)
                say(round_lines(record, total, time.perf_counter() - started))
                bar.update()

    def _send_back_absent_clients(self, stage: str, record: RoundRecord, stored_last: dict[str, int]) -> None:
        """To their last stored round, since a client can undo a rejected update only by reading a checkpoint."""
        last = self.server.state.last[stage]
        for name in list(last):
            if record.has_trained(name):
                continue
            if name in stored_last:
                last[name] = stored_last[name]
            else:
                del last[name]

    def _save_checkpoint(self) -> None:
        state = self.server.state
        step = len(state.history)
        checkpoint = manifest.checkpoint_folder(self.output_dir, step)
        stored.publish(checkpoint, self.server.models, state.to_json(), self.identity, step)
        folder.rotate(self.output_dir, limit=1, newest=step, best=None)
