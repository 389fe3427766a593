"""What a run shows: its lines, metrics.jsonl, all_results.json and report.html. Imports no Paddle."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from paddle_trainers.bench.reports import charts
from paddle_trainers.bench.reports.figures import number
from paddle_trainers.config.federated import ASSIGN, ASSIGN_TASKS
from paddle_trainers.console import say
from paddle_trainers.federated.federation import Federation
from paddle_trainers.storage import read_json_object, write_json, write_text

History = Sequence[Mapping[str, Any]]
HEADLINES = {"classification": "eval_accuracy", "span_qa": "eval_f1", "seq2seq": "eval_rougel"}
_SHOWN = ("loss", "contrastive_loss", *HEADLINES.values())
_WAYS = ("bytes_sent", "bytes_received")


def _size(count: float) -> str:
    unit, factor = next((pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= pair[1]), ("B", 1))
    return f"{count / factor:.4g} {unit}"


def _listed(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in scores.items())


def _title(record: Mapping[str, Any]) -> str:
    return f"{record['stage']} round {record['round']}" + (f" ({record['task']})" if "task" in record else "")


def _others(record: Mapping[str, Any], client: str) -> list[str]:
    return [name for name in record["groups"].get(client, ()) if name != client]


def round_lines(record: Mapping[str, Any], total: int, seconds: float) -> str:
    lines = [f"{_title(record)} of {total}: {seconds:.1f} s, {_size(sum(record['bytes_sent'].values()))} from clients"]
    for client, scores in record["scores"].items():
        hidden = "eval_accuracy" if scores.keys() & {"eval_f1", "eval_rougel"} else None
        shown = {name: scores[name] for name in _SHOWN if name in scores and name != hidden}
        grouped = f"; with {', '.join(others)}" if (others := _others(record, client)) else ""
        lines.append(f"  {client}: {_listed(shown)}{grouped}")
    return "\n".join(lines)


def _final_scores(federation: Federation, history: History) -> dict[str, dict[str, float]]:
    """Those of the last round. A client that missed it has none."""
    last, kept = history[-1], ("eval_", "test_") if federation.run.rounds else ("loss", "accuracy")
    return {
        client: {name: x for name, x in last["scores"].get(client, {}).items() if name.startswith(kept)}
        for client in federation.clients
    }


def _totals(history: History, way: str, client: str) -> int:
    return sum(record[way][client] for record in history)


def _missed(history: History, client: str) -> int:
    return sum("examples" not in record["scores"].get(client, {}) for record in history)


def write_progress(federation: Federation, history: History) -> None:
    events = []
    for step, record in enumerate(history, 1):
        for client in federation.clients:
            event = {"step": step, **{key: record[key] for key in ("stage", "round", "task") if key in record}}
            event |= {"client": client, **record["scores"].get(client, {}), "group": record["groups"].get(client, [])}
            events.append(event | {key: record[key][client] for key in (*_WAYS, "left_out") if client in record[key]})
    output_dir = Path(federation.run.output_dir)
    write_text(output_dir / "metrics.jsonl", "".join(json.dumps(event) + "\n" for event in events))
    write_text(output_dir / "report.html", render(federation, history))


def write_results(federation: Federation, history: History) -> None:
    """Where a finished run is run again, a client that is away keeps its scores."""
    write_progress(federation, history)
    path, scores = Path(federation.run.output_dir) / "all_results.json", _final_scores(federation, history)
    earlier = read_json_object(path).get("clients", {}) if path.exists() else {}
    scores = {client: own or earlier.get(client, {}) for client, own in scores.items()}
    results = {"format_version": 1, "method": federation.run.method, "clients": scores}
    results |= {way: {client: _totals(history, way, client) for client in federation.clients} for way in _WAYS}
    results["rounds_missed"] = {client: _missed(history, client) for client in federation.clients}
    write_json(path, results)
    for client, own in scores.items():
        say(f"{client}: {_listed(own) or 'no scores, since it missed the end; run the command again to ask it'}")
    say(f"The results are in {federation.run.output_dir}; open report.html to see them.")


def _chart(title: str, records: History, scores: Mapping[str, str], colours: Sequence[str]) -> dict[str, Any] | None:
    """`scores` names the score to draw for each client."""
    series = []
    for client, name in scores.items():
        points = [(x["round"], x["scores"][client][name]) for x in records if name in x["scores"].get(client, {})]
        series.append(charts.Series(client, colours.index(client), *np.array(points, float).reshape(-1, 2).T))
    return charts.line_chart(title, series)


def _charts(federation: Federation, history: History) -> list[dict[str, Any]]:
    names, tuned = list(federation.clients), [record for record in history if record["stage"] != ASSIGN]
    wanted = [
        (f"{task}: {score}", tuned, {name: score for name in names if federation.clients[name].task == task})
        for task, score in HEADLINES.items()
    ]
    wanted += [
        (title, tuned, dict.fromkeys(names, key))
        for title, key in (("Task loss", "loss"), ("Contrastive loss", "contrastive_loss"))
    ]
    for task in ASSIGN_TASKS:
        records = [record for record in history if record.get("task") == task]
        wanted.append((f"Assign: {task} loss", records, dict.fromkeys(names, "loss")))
    return [chart for parts in wanted if (chart := _chart(*parts, names))]


def _together(names: Sequence[str], records: History) -> list[list[str]]:
    counts = Counter((client, other) for record in records for client in names for other in _others(record, client))
    return [["", *names], *([a, *("" if a == b else str(counts[a, b]) for b in names)] for a in names)]


def _cell(record: Mapping[str, Any], client: str) -> str:
    if "examples" not in record["scores"].get(client, {}):
        return f"left out ({record['left_out'].get(client, '')})"
    return ", ".join(_others(record, client)) or "alone"


def render(federation: Federation, history: History) -> str:
    names, run = list(federation.clients), federation.run
    stages = {x["stage"]: [record for record in history if record["stage"] == x["stage"]] for x in history}
    clients = [["client", "task", "latest scores", "sent", "received", "rounds missed"]]
    for name, client in federation.clients.items():
        scored = (x["scores"].get(name, {}) for x in reversed(history))
        latest: Mapping[str, float] = next(
            (scores for scores in scored if any(key.startswith("eval_") for key in scores)), {}
        )
        shown = {key.removeprefix("eval_"): x for key, x in latest.items() if key.startswith(("eval_", "test_"))}
        sizes = (_size(_totals(history, way, name)) for way in _WAYS)
        clients.append([name, client.task, _listed(shown), *sizes, str(_missed(history, name))])
    by_round = [["round", *names, "sent by clients"]]
    by_round += [
        [_title(x), *(_cell(x, name) for name in names), _size(sum(x["bytes_sent"].values()))] for x in history
    ]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).parent, Path(charts.__file__).parent]),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    sums = (_size(sum(_totals(history, way, name) for name in names)) for way in _WAYS)
    page = environment.get_template("federation.html.jinja").render(
        title=Path(run.output_dir).resolve().name,
        subtitle=f"Federated training of {run.model_name_or_path}, method {run.method}",
        tiles=[
            ("clients", len(names)),
            *((f"{stage} rounds", len(records)) for stage, records in stages.items()),
            *zip(("sent by clients", "sent to clients"), sums, strict=True),
        ],
        names=names,
        clients=clients,
        charts=_charts(federation, history),
        together={stage: _together(names, records) for stage, records in stages.items() if stage != "isolated"},
        by_round=by_round,
        area=charts,
        alone=False,
    )
    return page.encode("utf-8", "replace").decode()
