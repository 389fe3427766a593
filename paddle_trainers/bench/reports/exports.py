"""Results as text for a terminal or a pull request, and in the formats of other CI tools."""

import re
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, Comparison
from paddle_trainers.bench.records.runs import Group
from paddle_trainers.bench.reports.figures import MEASURES, figures, number, table
from paddle_trainers.console import printable

SPEED, MEMORY = ("tokens_per_second", "ips"), ("peak_memory_mb",)
_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def plain(text: str) -> str:
    """Printable text that UTF-8 and XML can hold, which a file name or a JSON string need not be."""
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", printable(text))


def terminal(groups: Sequence[Group], comparison: Comparison | None) -> str:
    lines = []
    if groups:
        rows = [[plain(cell) for cell in row] for row in table(groups)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for label, *cells in rows:
            lines.append("  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    if comparison:
        lines += [""] if lines else []
        lines.append(f"{comparison.headline} ({comparison.evidence})")
        lines += [plain(f"  {item.status:<10}  {item.name}: {item.text}") for item in comparison.findings]
        lines += [plain(f"  {note}") for note in comparison.notes]
    return "\n".join(lines)


def markdown(groups: Sequence[Group], comparison: Comparison | None) -> str:
    blocks = [f"### {comparison.headline if comparison else 'Benchmark'}"]
    if comparison:
        findings = [[item.name, item.status, item.text] for item in comparison.findings]
        blocks += [_markdown_table([["measure", "verdict", "detail"], *findings], "---")]
        blocks += [_escaped(text) for text in (f"Evidence: {comparison.evidence}.", *comparison.notes)]
        if comparison.phases:
            blocks.append(_markdown_table(phase_table(comparison), "---:"))
    if groups:
        blocks.append(_markdown_table(table(groups), "---:"))
    return "\n\n".join(blocks) + "\n"


def phase_table(comparison: Comparison) -> list[list[str]]:
    rows = [
        [name, f"{old * 1000:.1f}", f"{new * 1000:.1f}", f"{round((new - old) * 1000, 1) + 0:+.1f}"]
        for name, (old, new) in comparison.phases.items()
    ]
    return [["phase", "base ms", "candidate ms", "change ms"], *rows]


def _markdown_table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    lines = [" | ".join(map(_escaped, row)) for row in rows]
    lines.insert(1, " | ".join(["---", *[alignment] * (len(rows[0]) - 1)]))
    return "\n".join(f"| {line} |" for line in lines)


def _escaped(text: str) -> str:
    """Text that stays text: no markup, no table cell's end, and no mention of a user."""
    return re.sub(r"([\\`*_\[\]<>|&~#$])", r"\\\1", plain(text)).replace("@", "@\u200b")


def junit(groups: Sequence[Group], comparison: Comparison | None) -> str:
    """A test case per finding, where too noisy to tell counts as skipped; without a comparison, one per job."""
    if comparison:
        cases = [(item.name, item.status, item.text) for item in comparison.findings]
    else:
        header, *rows = table(groups)
        cases = [(row[0], PASS, ", ".join(map("{}: {}".format, header[1:], row[1:]))) for row in rows]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="paddle-trainers bench", tests=str(len(cases)), errors="0")
    for name, status, text in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="bench", name=plain(name))
        if status != PASS:
            ElementTree.SubElement(case, "failure" if status == REGRESSION else "skipped", message=plain(text))
        ElementTree.SubElement(case, "system-out").text = plain(text)
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def job_name(group: Group) -> str:
    """A name that is the same from one commit to the next: the model's, and a sweep's settings."""
    path = str(group.runs[0].record.get("config", {}).get("model_name_or_path") or "training")
    model = path.rstrip("/").rpartition("/")[2]
    return f"{model} {group.label}" if "=" in group.label else model


def _named(groups: Sequence[Group]) -> dict[str, Group]:
    names = [job_name(group) for group in groups]
    return {
        name if names.count(name) == 1 else f"{name} {group.label}": group
        for name, group in zip(names, groups, strict=True)
    }


def github_action_benchmark(groups: Sequence[Group], measures: Sequence[str]) -> list[dict[str, Any]]:
    """That action takes one direction per file, so speed and memory each get their own."""
    entries = []
    for name, group in _named(groups).items():
        for measure, figure in figures(group.runs).items():
            if measure in measures:
                entry = {"name": f"{name} {measure}", "unit": MEASURES[measure][0], "value": figure.value}
                spread = {} if figure.reach is None else {"range": f"± {number(figure.reach)}"}
                entries.append({**entry, **spread, "extra": f"runs: {len(group.runs)}"})
    return entries


def bencher(groups: Sequence[Group]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name, group in _named(groups).items():
        for measure, figure in figures(group.runs).items():
            if measure in (*SPEED, *MEMORY):
                metric = results.setdefault(name, {}).setdefault(measure.replace("_", "-"), {"value": figure.value})
                if figure.reach is not None:
                    metric.update(lower_value=figure.value - figure.reach, upper_value=figure.value + figure.reach)
    return results


def tipc(group: Group) -> dict[str, Any]:
    """The result that Paddle's benchmark platform takes. Its `ips` is the total over all cards."""
    run, known = group.runs[0], figures(group.runs)
    config, versions = run.record.get("config", {}), run.record.get("versions", {})
    ranks, dtype = run.record.get("ranks", 1), str(run.record.get("workload", {}).get("dtype", ""))
    return {
        "model_branch": run.record.get("branch") or "",
        "model_commit": run.record.get("commit") or "",
        "model_name": job_name(group),
        "batch_size": config.get("per_device_train_batch_size") or int(run.columns["rows"].max(initial=0)),
        "fp_item": _PRECISIONS.get(dtype, dtype),
        "run_mode": "DP",
        "convergence_value": known["loss"].value if "loss" in known else "",
        "convergence_key": "loss:",
        "ips": round(known["ips"].value * ranks, 3) if "ips" in known else 0,
        "speed_unit": "sample/sec",
        "device_num": f"N1C{ranks}",
        "model_run_time": round(float(run.columns["seconds"].sum())),
        "frame_commit": versions.get("paddle_commit") or "",
        "frame_version": versions.get("paddle") or "",
    }
