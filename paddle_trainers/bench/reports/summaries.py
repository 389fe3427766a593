"""Results in short: for a terminal, a pull request and a CI server's test view."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, Comparison, Finding
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.tables import Table, figures_table, phase_table
from paddle_trainers.console import printable

_NOT_IN_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")
_MARKDOWN_SYNTAX = re.compile(r"([\\`*_\[\]<>|&~#$])")
_ALIGN_LEFT = "---"
_ALIGN_RIGHT = "---:"


def terminal_summary(groups: Sequence[RunGroup], comparison: Comparison | None) -> str:
    blocks = []
    if groups:
        blocks.append(_terminal_table(figures_table(groups)))
    if comparison:
        lines = [f"{comparison.headline} ({comparison.evidence})"]
        if comparison.job:
            lines.append(_plain(f"  job: {comparison.job}"))
        for finding in comparison.findings:
            lines.append(_plain(f"  {finding.status:<10}  {finding.name}: {finding.text}"))
        for note in comparison.notes:
            lines.append(_plain(f"  {note}"))
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def markdown_summary(groups: Sequence[RunGroup], comparison: Comparison | None) -> str:
    title = comparison.headline if comparison else "Benchmark"
    blocks = [f"### {title}"]
    if comparison:
        findings = [[finding.name, finding.status, finding.text] for finding in comparison.findings]
        blocks.append(_markdown_table([["measure", "verdict", "detail"], *findings], _ALIGN_LEFT))
        blocks.append(_escape_markdown(f"Evidence: {comparison.evidence}."))
        blocks.extend(_escape_markdown(note) for note in comparison.notes)
        if comparison.phases:
            blocks.append(_markdown_table(phase_table(comparison), _ALIGN_RIGHT))
    if groups:
        blocks.append(_markdown_table(figures_table(groups), _ALIGN_RIGHT))
    return "\n\n".join(blocks) + "\n"


def junit_summary(groups: Sequence[RunGroup], comparison: Comparison | None) -> str:
    """A test case per finding, where too noisy to tell counts as skipped; without a comparison, one per job."""
    findings = comparison.findings if comparison else _jobs_as_findings(groups)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name="paddle-trainers bench", tests=str(len(findings)), errors="0"
    )
    for finding in findings:
        text = _plain(finding.text)
        case = ElementTree.SubElement(suite, "testcase", classname="bench", name=_plain(finding.name))
        if finding.status != PASS:
            ElementTree.SubElement(case, "failure" if finding.status == REGRESSION else "skipped", message=text)
        ElementTree.SubElement(case, "system-out").text = text
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _jobs_as_findings(groups: Sequence[RunGroup]) -> list[Finding]:
    headings, *rows = figures_table(groups)
    findings = []
    for label, *cells in rows:
        text = ", ".join(f"{heading}: {cell}" for heading, cell in zip(headings[1:], cells, strict=True))
        findings.append(Finding(label, PASS, text))
    return findings


def _terminal_table(table: Table) -> str:
    rows = [[_plain(cell) for cell in row] for row in table]
    label_width, *widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for label, *cells in rows:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([label.ljust(label_width), *aligned]))
    return "\n".join(lines)


def _markdown_table(table: Table, alignment: str) -> str:
    """`alignment` is that of every column but the first."""
    headings, *body = [[_escape_markdown(cell) for cell in row] for row in table]
    rule = [_ALIGN_LEFT] + [alignment] * (len(headings) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *body))


def _escape_markdown(text: str) -> str:
    """Text that stays text: no markup, no table cell's end, and no mention of a user."""
    return _MARKDOWN_SYNTAX.sub(r"\\\1", _plain(text)).replace("@", "@\u200b")


def _plain(text: str) -> str:
    """Printable text that UTF-8 and XML can hold, which a file name or a JSON string need not be."""
    return _NOT_IN_XML.sub("\ufffd", printable(text))
