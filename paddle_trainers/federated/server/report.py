"""report.html: scores by round, who was grouped with whom, and bytes. Imports no Paddle."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.reports import charts
from paddle_trainers.bench.reports.page import render_page
from paddle_trainers.config.federated import ASSIGN, ASSIGN_TASKS
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import Scores
from paddle_trainers.federated.server.state import RoundRecord, rounds_missed, total_bytes

MAIN_SCORES = {"classification": "eval_accuracy", "span_qa": "eval_f1", "seq2seq": "eval_rougel"}
_TEMPLATE = Path(__file__).with_name("federation.html.jinja")
_BYTE_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3}
Table = list[list[str]]  # its first row is the header


def format_bytes(count: int) -> str:
    for unit, size in _BYTE_UNITS.items():
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count} B"


def format_scores(scores: Scores) -> str:
    return ", ".join(f"{name} {format_number(value)}" for name, value in scores.items())


def round_title(record: RoundRecord) -> str:
    title = f"{record.stage} round {record.round}"
    return f"{title} ({record.task})" if record.task else title


def _charts(federation: Federation, history: Sequence[RoundRecord]) -> list[charts.LineChart]:
    names = list(federation.clients)

    def chart(
        title: str, score: str, records: Sequence[RoundRecord], clients: Sequence[str]
    ) -> charts.LineChart | None:
        series = []
        for client in clients:
            scored = [record for record in records if score in record.scores_of(client)]
            rounds = np.array([record.round for record in scored], float)
            values = np.array([record.scores[client][score] for record in scored], float)
            series.append(charts.Series(client, names.index(client), rounds, values))
        return charts.line_chart(title, series)

    drawn = []
    tune_rounds = [record for record in history if record.stage != ASSIGN]
    for task, score in MAIN_SCORES.items():
        clients = [name for name in names if federation.clients[name].task == task]
        drawn.append(chart(f"{task}: {score}", score, tune_rounds, clients))
    drawn.append(chart("Task loss", "loss", tune_rounds, names))
    drawn.append(chart("Contrastive loss", "contrastive_loss", tune_rounds, names))
    for task in ASSIGN_TASKS:
        task_rounds = [record for record in history if record.task == task]
        drawn.append(chart(f"Assign: {task} loss", "loss", task_rounds, names))
    return [each for each in drawn if each]


def _latest_evaluation(history: Sequence[RoundRecord], client: str) -> Scores:
    for record in reversed(history):
        scores = record.scores_of(client)
        if any(name.startswith("eval_") for name in scores):
            evaluated = [name for name in scores if name.startswith(("eval_", "test_"))]
            return {name.removeprefix("eval_"): scores[name] for name in evaluated}
    return {}


def _clients_table(federation: Federation, history: Sequence[RoundRecord]) -> Table:
    table = [["client", "task", "latest scores", "sent", "received", "rounds missed"]]
    for name, client in federation.clients.items():
        scores = format_scores(_latest_evaluation(history, name))
        sent, received = total_bytes(history, name)
        missed = rounds_missed(history, name)
        table.append([name, client.task, scores, format_bytes(sent), format_bytes(received), str(missed)])
    return table


def _grouping_table(names: Sequence[str], records: Sequence[RoundRecord]) -> Table:
    """In how many rounds a row's group had a column's client."""
    table = [["", *names]]
    for client in names:
        row = [client]
        for other in names:
            count = sum(other in record.groups.get(client, []) for record in records)
            row.append("" if other == client else str(count))
        table.append(row)
    return table


def _rounds_table(names: Sequence[str], history: Sequence[RoundRecord]) -> Table:
    table = [["round", *names, "sent by clients"]]
    for record in history:
        row = [round_title(record)]
        for client in names:
            if record.has_trained(client):
                row.append(", ".join(record.partners_of(client)) or "alone")
            else:
                row.append(f"left out ({record.left_out.get(client, '')})")
        row.append(format_bytes(sum(record.bytes_sent.values())))
        table.append(row)
    return table


def render(federation: Federation, history: Sequence[RoundRecord]) -> str:
    run = federation.run
    names = list(federation.clients)
    by_stage: dict[str, list[RoundRecord]] = {}
    for record in history:
        by_stage.setdefault(record.stage, []).append(record)

    tiles: list[tuple[str, int | str]] = [("clients", len(names))]
    tiles += [(f"{stage} rounds", len(records)) for stage, records in by_stage.items()]
    sent = sum(sum(record.bytes_sent.values()) for record in history)
    received = sum(sum(record.bytes_received.values()) for record in history)
    tiles += [("sent by clients", format_bytes(sent)), ("sent to clients", format_bytes(received))]

    return render_page(
        _TEMPLATE,
        title=Path(run.output_dir).resolve().name,
        subtitle=f"Federated training of {run.model_name_or_path}, method {run.method}",
        tiles=tiles,
        names=names,
        clients=_clients_table(federation, history),
        charts=_charts(federation, history),
        together={stage: _grouping_table(names, records) for stage, records in by_stage.items() if stage != "isolated"},
        by_round=_rounds_table(names, history),
        alone=False,
    )
