"""report.html: gains over training alone, scores by round, who was grouped with whom, and bytes. Imports no Paddle."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.reports import charts
from paddle_trainers.bench.reports.page import render_page
from paddle_trainers.config.federated import ASSIGN, ASSIGN_TASKS
from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.messages import Scores
from paddle_trainers.federated.server.baseline import MAIN_SCORES, Gain, TrainedAlone, gains_in
from paddle_trainers.federated.server.state import RoundRecord, rounds_missed, total_bytes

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


def format_points(difference: float) -> str:
    """A difference of two scores that run from 0 to 1."""
    return f"{100 * difference:+.1f}"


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


def _latest_gains(history: Sequence[RoundRecord], alone: Mapping[str, TrainedAlone]) -> tuple[str, dict[str, Gain]]:
    """Those of the last round that was evaluated, after its title."""
    for record in reversed(history):
        gains = gains_in(record, alone)
        if gains:
            return round_title(record), gains
    return "", {}


def _gains_table(federation: Federation, gains: Mapping[str, Gain], alone: Mapping[str, TrainedAlone]) -> Table:
    """With the steps and the rate of each side, since a baseline that was trained badly is easy to beat."""
    table = [["client", "score", "alone", "federated", "gain in points", "steps, rate alone", "steps, rate here"]]
    steps = federation.run.rounds * federation.run.local_steps
    for name, gain in gains.items():
        scores = [gain.score.removeprefix("eval_"), f"{gain.alone:.1%}", f"{gain.federated:.1%}"]
        trained_alone = f"{alone[name].steps:,}, {alone[name].learning_rate:g}"
        trained_here = f"{steps:,}, {federation.clients[name].learning_rate:g}"
        table.append([name, *scores, format_points(gain.gain), trained_alone, trained_here])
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


def render(federation: Federation, history: Sequence[RoundRecord], alone: Mapping[str, TrainedAlone]) -> str:
    run = federation.run
    names = list(federation.clients)
    by_stage: dict[str, list[RoundRecord]] = {}
    for record in history:
        by_stage.setdefault(record.stage, []).append(record)

    gains_round, gains = _latest_gains(history, alone)
    tiles: list[tuple[str, int | str]] = [("clients", len(names))]
    if gains:
        tiles.append(("better than alone", f"{sum(gain.gain > 0 for gain in gains.values())} of {len(gains)}"))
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
        gains=_gains_table(federation, gains, alone) if gains else None,
        gains_remark=f"on each client's dev rows after {gains_round}, against {run.baseline}",
        clients=_clients_table(federation, history),
        charts=_charts(federation, history),
        together={stage: _grouping_table(names, records) for stage, records in by_stage.items() if stage != "isolated"},
        by_round=_rounds_table(names, history),
        alone=False,
    )
