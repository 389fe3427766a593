"""The server: one model for each client, and the exchanges of a round."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from paddle_trainers.config.federated import ASSIGN, TUNE
from paddle_trainers.console import say
from paddle_trainers.data.io.cache import digest
from paddle_trainers.errors import UserError
from paddle_trainers.federated import messages, stored
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import Arrays, Message, Rejected, Transport, as_part, check_arrays
from paddle_trainers.federated.server import aggregation
from paddle_trainers.federated.server.start import Start

T = TypeVar("T")


@dataclass
class State:
    """With the models, all that a resumed run needs. `history` has a record of each round."""

    history: list[dict[str, Any]] = field(default_factory=list)
    last: dict[str, dict[str, int]] = field(default_factory=lambda: {ASSIGN: {}, TUNE: {}})
    handed_over: list[str] = field(default_factory=list)
    rankings: dict[str, list[str]] = field(default_factory=dict)
    groups: dict[str, list[str]] = field(default_factory=dict)


class Server:
    """`assigned` is the folder of the Assign stage's final models."""

    def __init__(self, federation: Federation, transport: Transport, start: Start, assigned: Path) -> None:
        self.run, self.clients, self.transport = federation.run, federation.clients, transport
        self.start, self.assigned, self.state = start, assigned, State()
        self.models: dict[str, Arrays] = {}
        self.record: dict[str, Any] = {}
        self.synthetic: Arrays = {}

    def open_round(self, stage: str, number: int) -> None:
        self.record = {"stage": self.run.stage_name(stage), "round": number, "scores": {}, "groups": {}, "left_out": {}}
        self.record |= {way: dict.fromkeys(self.clients, 0) for way in ("bytes_sent", "bytes_received")}

    @cached_property
    def _agreed(self) -> dict[str, str]:
        return {name: digest(self.run.agreed(client)) for name, client in self.clients.items()}

    def _ask(
        self, action: str, stage: str, requests: Mapping[str, Message], read: Callable[[str, Message], T]
    ) -> dict[str, T]:
        """What `read` makes of each reply. A client with no reply, or a rejected one, is named and left out."""
        record, results = self.record, {}
        for name, request in requests.items():
            request.values |= {"protocol": messages.PROTOCOL, "action": action, "stage": stage}
            request.values |= {"agreed": self._agreed[name], "model": self.start.model.base_digest}
            request.values |= {"round": record["round"], "last": self.state.last[stage].get(name, 0)}
        replies = self.transport.exchange(requests) if requests else {}
        for name, request in requests.items():
            try:
                if isinstance(reply := replies[name], str):
                    reason = reply
                else:
                    record["bytes_received"][name] += request.size
                    record["bytes_sent"][name] += reply.size
                    results[name] = read(name, reply)
                    continue
            except Rejected as error:
                reason = f"its answer was rejected: {error}"
            record["left_out"][name] = f"{action}: {reason}"
            say(f"{record['stage']} round {record['round']}: client {name} is left out of {action}, since {reason}.")
        return results

    def _require_some(self, results: Mapping[str, Any]) -> None:
        if not results:
            raise UserError(
                f"No client took part in {self.record['stage']} round {self.record['round']}. See the reasons above, "
                "then run the command again to resume."
            )

    def _with_weights(self, name: str, **values: Any) -> Message:
        return Message(values, as_part("weights", self.models[name]))

    def _train(
        self, stage: str, requests: Mapping[str, Message], group: Callable[[dict[str, Arrays]], dict[str, list[str]]]
    ) -> None:
        def read(name: str, reply: Message) -> tuple[Arrays, int, dict[str, float]]:
            check_arrays(reply.arrays, {f"delta/{key}": array.shape for key, array in self.models[name].items()})
            most = self.run.schedule(stage)[1] * self.clients[name].rows_per_step
            return reply.part("delta"), messages.checked_count(reply, "examples", most), messages.checked_scores(reply)

        self._require_some(updates := self._ask("train", stage, requests, read))
        deltas, examples = {name: x[0] for name, x in updates.items()}, {name: x[1] for name, x in updates.items()}
        groups = self.record["groups"] = group(deltas)
        weights = (self.run.inside_weight, self.run.outside_weight) if self.run.method == "atc" else (1.0, 0.0)
        self.models |= aggregation.aggregate(self.models, deltas, examples, groups, *weights)
        for name, (_, count, scores) in updates.items():
            self.record["scores"][name] = {**scores, "examples": count}
            self.state.last[stage][name] = self.record["round"]

    def assign_round(self, number: int) -> None:
        tasks, random = self.run.assign_tasks, np.random.RandomState([self.run.seed_for("task"), number])
        task = self.record["task"] = tasks[random.randint(len(tasks)) if number > 1 else 0]
        closing = number == self.run.assign_rounds and not self.run.rounds

        def group(deltas: dict[str, Arrays]) -> dict[str, list[str]]:
            apart = aggregation.distances(list(deltas.values()))
            return aggregation.clusters(list(deltas), apart, self.run.assign_clusters)

        self._train(
            ASSIGN, {name: self._with_weights(name, task=task, closing=closing) for name in self.clients}, group
        )

    def hand_over(self, rows: int) -> None:
        """Gives their Assign models to the clients that lack them. With `rows`, builds the synthetic set."""
        models = {k: stored.read_arrays(self.assigned, k) for k in self.clients if k not in self.state.handed_over}
        config = self.start.model.config

        def read(name: str, reply: Message) -> np.ndarray | None:
            shape = np.shape(reply.arrays.get("states", ()))
            most = min(self.run.contrast_length or np.inf, config.max_position_embeddings)
            length = shape[1] if len(shape) == 3 and 1 <= shape[1] <= most else 1
            check_arrays(reply.arrays, {"states": (rows, length, config.hidden_size)} if rows else {})
            return reply.arrays.get("states")

        requests = {name: Message({"rows": rows}, as_part("weights", model)) for name, model in models.items()}
        replies = self._ask("hand_over", ASSIGN, requests, read)
        self.state.handed_over += replies
        if rows:
            self._require_some(replies)
            states = [part for part in replies.values() if part is not None]
            mixed = aggregation.mixed_states(states, self.run.contrast_primary_weight, self.run.seed_for("synthetic"))
            self.synthetic = {"states": mixed, "tokens": self.start.likeliest_tokens(mixed, list(models.values()))}

    def _prepare(self) -> dict[str, Arrays]:
        """Each client's positives and negatives, by the last round's ranking: their vectors of the synthetic set."""
        state, shape = self.state, (len(self.synthetic["tokens"]), self.start.model.config.hidden_size)
        if not any(len(group) > 1 for group in state.groups.values()):
            return {}

        def request(name: str) -> Message:
            used = {key: x for key, x in self.models[name].items() if key.startswith(("decoder.", "contrast_head."))}
            return Message({}, as_part("weights", used))

        def read(name: str, reply: Message) -> np.ndarray:
            check_arrays(reply.arrays, {"vectors": shape})
            return reply.arrays["vectors"]

        vectors, peers = self._ask("prepare", TUNE, {name: request(name) for name in state.rankings}, read), {}
        for name in vectors:
            ranking = [other for other in state.rankings[name] if other in vectors]
            sides = aggregation.contrast_peers(ranking, state.groups[name], self.run.contrast_topk)
            near, far = (np.array([vectors[k] for k in side], np.float32).reshape(-1, *shape) for side in sides)
            peers[name] = {"positives": near, "negatives": far} if len(near) else {}
        return peers

    def _neighbours(self, deltas: dict[str, Arrays]) -> dict[str, list[str]]:
        if self.run.method == "isolated":
            return {name: [name] for name in deltas}
        if self.run.method == "fedavg":  # there is one model, which also moves for those who are away
            return {name: list(deltas) for name in self.clients}
        rankings = aggregation.rankings(list(deltas), aggregation.distances(list(deltas.values())))
        self.state.rankings = rankings
        self.state.groups = {name: ranking[: self.clients[name].neighbours] for name, ranking in rankings.items()}
        return self.state.groups

    def tune_round(self) -> None:
        peers = self._prepare() if self.synthetic else {}
        requests = {name: self._with_weights(name) for name in self.clients if name not in self.record["left_out"]}
        for name, request in requests.items():
            request.arrays |= as_part("peers", peers.get(name, {}))
            request.arrays |= as_part("synthetic", {} if name in self.state.last[TUNE] else self.synthetic)
        self._train(TUNE, requests, self._neighbours)

    def evaluate(self, *, closing: bool) -> None:
        """The closing one asks each client that ever trained, and the others each that took part in this round."""
        names = self.state.last[TUNE] if closing else self.record["scores"]
        requests = {name: self._with_weights(name, closing=closing) for name in self.clients if name in names}
        for name, scores in self._ask("evaluate", TUNE, requests, lambda _, x: messages.checked_scores(x)).items():
            self.record["scores"][name] = {**self.record["scores"].get(name, {}), **scores}
