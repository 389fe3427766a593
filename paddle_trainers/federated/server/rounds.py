"""The server: one model for each client, and the exchanges of a round.

Under ATC a client that is left out of a round keeps its model as it was, and under FedAvg that moves with its group's.

Before Contrast, each client encodes its first M rows, and the server mixes them into the synthetic set, whose tokens
are the argmax of the clients' averaged MLM heads. Each round a client makes a vector of each synthetic row with its
decoder. It trains its own vectors towards those of its group, and away from those of the farthest clients; a step takes
the synthetic rows that have the numbers of its real ones. That term is absent in the first round, for a client that is
alone in its group, and in a step with no row among the first M.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from paddle_trainers.config.federated import ASSIGN, TUNE
from paddle_trainers.console import say
from paddle_trainers.data.io.cache import digest
from paddle_trainers.errors import UserError
from paddle_trainers.federated import stored
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import (
    PREPARE_PREFIXES,
    Action,
    Arrays,
    Message,
    Rejected,
    RequestValues,
    Transport,
    as_group,
)
from paddle_trainers.federated.server import aggregation
from paddle_trainers.federated.server.replies import ClientUpdate, read_scores, read_states, read_update, read_vectors
from paddle_trainers.federated.server.state import ClientGroups, RoundRecord, ServerState

if TYPE_CHECKING:
    from paddle_trainers.federated.server.starting_model import StartingModel

T = TypeVar("T")


class Server:
    """Each public method runs a part of a round, and notes what happens in that round's `record`."""

    def __init__(self, federation: Federation, transport: Transport, start: "StartingModel") -> None:
        self.federation = federation
        self.run = federation.run
        self.clients = federation.clients
        self.transport = transport
        self.start = start
        self.state = ServerState()
        self.models: dict[str, Arrays] = {}  # each client's shared parameters
        self.synthetic: Arrays = {}  # its states and its tokens

    def assign_round(self, record: RoundRecord) -> None:
        """All clients train one self-supervised task, and are clustered by their updates."""
        record.task = self._assign_task(record.round)
        closing = record.round == self.run.assign_rounds and not self.run.rounds
        arrays = {name: as_group("weights", self.models[name]) for name in self.clients}
        updates = self._train(record, ASSIGN, arrays, closing)
        distances = aggregation.cosine_distances([update.delta for update in updates.values()])
        record.groups = aggregation.clusters(list(updates), distances, self.run.assign_clusters)
        self._apply_updates(record, ASSIGN, updates)

    def hand_over(self, record: RoundRecord, assign_folder: Path, rows: int) -> None:
        """Gives their Assign models to the clients that lack them. With `rows`, builds the synthetic set."""
        lacking = [name for name in self.clients if name not in self.state.handed_over]
        models = {name: stored.read_arrays(assign_folder, name) for name in lacking}
        most_positions = min(self.run.contrast_length or self.start.positions, self.start.positions)
        states = self._ask(
            record,
            "hand_over",
            ASSIGN,
            {name: as_group("weights", model) for name, model in models.items()},
            lambda _, reply: read_states(reply, rows, most_positions, self.start.width),
            rows=rows,
        )
        self.state.handed_over.extend(states)
        if not rows:
            return
        _require_a_client(record, states)
        sent_states = [array for array in states.values() if array is not None]
        mixed = aggregation.mixed_states(sent_states, self.run.contrast_primary_weight, self.run.seed_for("synthetic"))
        self.synthetic = {"states": mixed, "tokens": self.start.likeliest_tokens(mixed, list(models.values()))}

    def tune_round(self, record: RoundRecord) -> None:
        """Each client trains its own task: under ATC with the contrastive term."""
        peers = self._peer_vectors(record)
        arrays = {}
        for name in self.clients:
            if name in record.left_out:
                continue
            arrays[name] = as_group("weights", self.models[name]) | as_group("peers", peers.get(name, {}))
            if name not in self.state.last[TUNE]:
                arrays[name] |= as_group("synthetic", self.synthetic)
        updates = self._train(record, TUNE, arrays)
        record.groups = self._tune_groups(record.round, updates)
        self._apply_updates(record, TUNE, updates)

    def evaluate(self, record: RoundRecord, *, closing: bool) -> None:
        """The closing one asks each client that ever trained, and the others each that took part in this round."""
        asked = self.state.last[TUNE].keys() if closing else record.scores.keys()
        arrays = {name: as_group("weights", self.models[name]) for name in self.clients if name in asked}
        results = self._ask(record, "evaluate", TUNE, arrays, lambda _, reply: read_scores(reply), closing=closing)
        for name, scores in results.items():
            record.scores[name] = record.scores_of(name) | scores

    def _ask(
        self,
        record: RoundRecord,
        action: Action,
        stage: str,
        arrays: Mapping[str, Arrays],
        read: Callable[[str, Message], T],
        *,
        task: str | None = None,
        rows: int | None = None,
        closing: bool | None = None,
    ) -> dict[str, T]:
        """Sends each client of `arrays` a request, and returns what `read` makes of its name and its reply.

        A client with no reply, or a rejected one, is named and left out.
        """
        requests = {}
        for name in arrays:
            values = RequestValues(
                action=action,
                stage=stage,
                round=record.round,
                last=self.state.last[stage].get(name, 0),
                agreed=digest(self.run.agreed(self.clients[name])),
                model=self.start.digest,
                task=task,
                rows=rows,
                closing=closing,
            )
            requests[name] = values.to_message(arrays[name])
        replies = self.transport.exchange(requests) if requests else {}

        results = {}
        for name, request in requests.items():
            reply = replies[name]
            if isinstance(reply, str):
                _leave_out(record, name, action, reply)
                continue
            record.bytes_received[name] += request.size
            record.bytes_sent[name] += reply.size
            try:
                results[name] = read(name, reply)
            except Rejected as error:
                _leave_out(record, name, action, f"its answer was rejected: {error}")
        return results

    def _train(
        self, record: RoundRecord, stage: str, arrays: Mapping[str, Arrays], closing: bool | None = None
    ) -> dict[str, ClientUpdate]:
        _, steps = self.run.schedule(stage)

        def read(name: str, reply: Message) -> ClientUpdate:
            return read_update(reply, self.models[name], most_examples=steps * self.clients[name].rows_per_step)

        updates = self._ask(record, "train", stage, arrays, read, task=record.task, closing=closing)
        _require_a_client(record, updates)
        return updates

    def _apply_updates(self, record: RoundRecord, stage: str, updates: Mapping[str, ClientUpdate]) -> None:
        is_atc = self.run.method == "atc"
        self.models |= aggregation.aggregate(
            self.models,
            deltas={name: update.delta for name, update in updates.items()},
            examples={name: update.examples for name, update in updates.items()},
            groups=record.groups,
            inside=self.run.inside_weight if is_atc else 1.0,
            outside=self.run.outside_weight if is_atc else 0.0,
        )
        for name, update in updates.items():
            record.scores[name] = {**update.scores, "examples": update.examples}
            self.state.last[stage][name] = record.round

    def _assign_task(self, round_number: int) -> str:
        tasks = self.run.assign_tasks
        if round_number == 1:
            return tasks[0]
        random = np.random.RandomState([self.run.seed_for("task"), round_number])
        return tasks[random.randint(len(tasks))]

    def _tune_groups(self, round_number: int, updates: Mapping[str, ClientUpdate]) -> ClientGroups:
        names = list(updates)
        if self.run.method == "isolated":
            return {name: [name] for name in names}
        if self.run.method == "fedavg":  # a group has one model, which also moves for those who are away
            present = {name: [x for x in self.federation.group_of(name) if x in updates] for name in self.clients}
            return {name: group for name, group in present.items() if group}
        has_newcomer = not updates.keys() <= self.state.groups.keys()
        if round_number <= (self.run.regroup_rounds or self.run.rounds) or has_newcomer:
            self._find_neighbours(updates)
        return {name: [other for other in self.state.groups[name] if other in updates] for name in names}

    def _find_neighbours(self, updates: Mapping[str, ClientUpdate]) -> None:
        distances = aggregation.cosine_distances([update.delta for update in updates.values()])
        self.state.rankings = aggregation.rankings(list(updates), distances)
        self.state.groups = {
            name: ranking[: self.clients[name].neighbours] for name, ranking in self.state.rankings.items()
        }

    def _peer_vectors(self, record: RoundRecord) -> dict[str, Arrays]:
        """Each client's positives and negatives, by the last round's ranking: their vectors of the synthetic set."""
        has_peers = any(len(group) > 1 for group in self.state.groups.values())
        if not self.synthetic or not has_peers:
            return {}
        rows = len(self.synthetic["tokens"])
        width = self.start.width
        arrays = {}
        for name in self.state.rankings:
            needed = {key: array for key, array in self.models[name].items() if key.startswith(PREPARE_PREFIXES)}
            arrays[name] = as_group("weights", needed)
        vectors = self._ask(record, "prepare", TUNE, arrays, lambda _, reply: read_vectors(reply, rows, width))

        def stacked(names: list[str]) -> np.ndarray:
            return np.array([vectors[name] for name in names], np.float32).reshape(-1, rows, width)

        peers = {}
        for name in vectors:
            ranking = [other for other in self.state.rankings[name] if other in vectors]
            positives, negatives = aggregation.contrast_peers(ranking, self.state.groups[name], self.run.contrast_topk)
            if positives:
                peers[name] = {"positives": stacked(positives), "negatives": stacked(negatives)}
        return peers


def _leave_out(record: RoundRecord, client: str, action: Action, reason: str) -> None:
    record.left_out[client] = f"{action}: {reason}"
    say(f"{record.stage} round {record.round}: client {client} is left out of {action}, since {reason}.")


def _require_a_client(record: RoundRecord, results: Mapping[str, object]) -> None:
    if not results:
        raise UserError(
            f"No client took part in {record.stage} round {record.round}. See the reasons above, then run the command "
            "again to resume."
        )
