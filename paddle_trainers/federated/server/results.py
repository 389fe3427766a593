"""What a run prints and writes: a round's lines, metrics.jsonl and all_results.json. Imports no Paddle."""

import json
from collections.abc import Sequence
from pathlib import Path

from paddle_trainers.console import say
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import Scores
from paddle_trainers.federated.server import report
from paddle_trainers.federated.server.state import RoundRecord, rounds_missed, total_bytes
from paddle_trainers.run_files import RESULTS_FILE
from paddle_trainers.storage import read_json_object, write_json, write_text

FORMAT_VERSION = 1
_PRINTED_SCORES = ("loss", "contrastive_loss", *report.MAIN_SCORES.values())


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


def write_progress(federation: Federation, history: Sequence[RoundRecord]) -> None:
    lines = []
    for step, record in enumerate(history, 1):
        lines += [_metrics_line(step, record, client) for client in federation.clients]
    output_dir = Path(federation.run.output_dir)
    write_text(output_dir / "metrics.jsonl", "".join(lines))
    write_text(output_dir / "report.html", report.render(federation, history))


def _final_scores(federation: Federation, last_round: RoundRecord, results_file: Path) -> dict[str, Scores]:
    """A client that missed the last round has none, unless it had some when the finished run was last run."""
    earlier = read_json_object(results_file).get("clients", {}) if results_file.exists() else {}
    prefixes = ("eval_", "test_") if federation.run.rounds else ("loss", "accuracy")
    final = {}
    for client in federation.clients:
        scores = {name: value for name, value in last_round.scores_of(client).items() if name.startswith(prefixes)}
        final[client] = scores or earlier.get(client, {})
    return final


def write_results(federation: Federation, history: Sequence[RoundRecord]) -> None:
    write_progress(federation, history)
    results_file = Path(federation.run.output_dir) / RESULTS_FILE
    final_scores = _final_scores(federation, history[-1], results_file)
    sent = {}
    received = {}
    for client in federation.clients:
        sent[client], received[client] = total_bytes(history, client)
    results = {
        "format_version": FORMAT_VERSION,
        "method": federation.run.method,
        "clients": final_scores,
        "bytes_sent": sent,
        "bytes_received": received,
        "rounds_missed": {client: rounds_missed(history, client) for client in federation.clients},
    }
    write_json(results_file, results)
    for client, scores in final_scores.items():
        if scores:
            say(f"{client}: {report.format_scores(scores)}")
        else:
            say(f"{client}: no scores, since it missed the end; run the command again to ask it")
    say(f"The results are in {federation.run.output_dir}; open report.html to see them.")
