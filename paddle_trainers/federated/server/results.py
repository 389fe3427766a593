"""What a run prints and writes: a round's lines, metrics.jsonl and all_results.json. Imports no Paddle."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from paddle_trainers.console import say
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import Scores
from paddle_trainers.federated.server import report
from paddle_trainers.federated.server.baseline import MAIN_SCORES, Gain, Setup, TrainedAlone, gains_in
from paddle_trainers.federated.server.state import RoundRecord, rounds_missed, total_bytes
from paddle_trainers.run_files import RESULTS_FILE
from paddle_trainers.storage import read_json_object, write_json, write_text

FORMAT_VERSION = 1
_PRINTED_SCORES = ("loss", "contrastive_loss", *MAIN_SCORES.values())


def round_lines(record: RoundRecord, total: int, seconds: float) -> str:
    sent = report.format_bytes(sum(record.bytes_sent.values()))
    lines = [f"{report.round_title(record)} of {total}: {seconds:.1f} s, {sent} from clients"]
    for client, scores in record.scores.items():
        shown = {name: scores[name] for name in _PRINTED_SCORES if name in scores}
        if "eval_f1" in shown or "eval_rougel" in shown:
            shown.pop("eval_accuracy", None)  # it is not the main score of those tasks
        line = f"  {client}: {report.format_scores(shown)}"
        partners = record.partners_of(client)
        if partners:
            line += f"; with {', '.join(partners)}"
        lines.append(line)
    return "\n".join(lines)


def _metrics_line(step: int, record: RoundRecord, client: str) -> str:
    event: dict[str, object] = {"step": step, "stage": record.stage, "round": record.round}
    if record.task is not None:
        event["task"] = record.task
    event["client"] = client
    event |= record.scores_of(client)
    event["group"] = record.groups.get(client, [])
    event["bytes_sent"] = record.bytes_sent[client]
    event["bytes_received"] = record.bytes_received[client]
    if client in record.left_out:
        event["left_out"] = record.left_out[client]
    return json.dumps(event) + "\n"


@dataclass
class ResultFiles:
    """`setups` and `alone` lack a client that was away when the run resumed. Without a baseline `alone` is empty."""

    federation: Federation
    setups: Mapping[str, Setup]
    alone: Mapping[str, TrainedAlone]

    @property
    def output_dir(self) -> Path:
        return Path(self.federation.run.output_dir)

    def write_progress(self, history: Sequence[RoundRecord]) -> None:
        lines = []
        for step, record in enumerate(history, 1):
            lines += [_metrics_line(step, record, client) for client in self.federation.clients]
        write_text(self.output_dir / "metrics.jsonl", "".join(lines))
        write_text(self.output_dir / "report.html", report.render(self.federation, history, self.alone))

    def write_final(self, history: Sequence[RoundRecord]) -> None:
        self.write_progress(history)
        clients = self.federation.clients
        scores, setups = self._final_scores(history[-1])
        sent = {}
        received = {}
        for client in clients:
            sent[client], received[client] = total_bytes(history, client)
        gains = gains_in(history[-1], self.alone)
        results = {
            "format_version": FORMAT_VERSION,
            "method": self.federation.run.method,
            "clients": scores,
            "gains": {client: asdict(gain) for client, gain in gains.items()},
            "bytes_sent": sent,
            "bytes_received": received,
            "rounds_missed": {client: rounds_missed(history, client) for client in clients},
            "setups": setups,
        }
        write_json(self.output_dir / RESULTS_FILE, results)
        _say_results(scores, gains)
        say(f"The results are in {self.federation.run.output_dir}; open report.html to see them.")

    def _final_scores(self, last_round: RoundRecord) -> tuple[dict[str, Scores], dict[str, Setup | None]]:
        """Each client's, and what they were reached on.

        A client that missed the last round has none, unless it had some when the finished run was last run.
        """
        results_file = self.output_dir / RESULTS_FILE
        earlier = read_json_object(results_file) if results_file.exists() else {}
        prefixes = ("eval_", "test_") if self.federation.run.rounds else ("loss", "accuracy")
        scores = {}
        setups = {}
        for client in self.federation.clients:
            latest = {name: value for name, value in last_round.scores_of(client).items() if name.startswith(prefixes)}
            scores[client] = latest or earlier.get("clients", {}).get(client, {})
            setups[client] = self.setups.get(client) if latest else earlier.get("setups", {}).get(client)
        return scores, setups


def _say_results(scores: Mapping[str, Scores], gains: Mapping[str, Gain]) -> None:
    for client, own in scores.items():
        if own:
            say(f"{client}: {report.format_scores(own)}")
        else:
            say(f"{client}: no scores, since it missed the end; run the command again to ask it")
    if gains:
        say("Gain over training alone, in points:")
    for client, gain in gains.items():
        say(f"  {client}: {report.format_points(gain.gain)} ({gain.score} {gain.alone:.1%} to {gain.federated:.1%})")
