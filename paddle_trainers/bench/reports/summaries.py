"""Results in short: for a terminal, a pull request and a CI server's test view."""

import re
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, Comparison, Finding
from paddle_trainers.bench.git import short
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.figures import SPREAD_LEGEND
from paddle_trainers.bench.reports.opening import opening_sentence
from paddle_trainers.bench.reports.tables import Table, changes_table, figures_table, phase_table, scores_table
from paddle_trainers.console import printable

_NOT_IN_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")
_MARKDOWN_SYNTAX = re.compile(r"([\\`*_\[\]<>|&~#$])")
_ALIGN_LEFT = "---"
_ALIGN_RIGHT = "---:"


def terminal_summary(groups: Sequence[RunGroup], comparison: Comparison | None) -> str:
    blocks = []
    sentence = opening_sentence(groups, comparison)
    if sentence:
        blocks.append(_plain(sentence))
    scores = scores_table(groups) if len(groups) > 1 else None
    if scores:
        blocks.append(_terminal_table(scores))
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
    blocks = [f"### {title}", _escape_markdown(opening_sentence(groups, comparison))]
    if comparison:
        blocks.extend(_markdown_verdict(comparison))
    scores = scores_table(groups)
    if scores:
        blocks.append(_markdown_table(scores, _ALIGN_RIGHT))

    timed = [group for group in groups if group.runs]
    if timed:
        blocks.append(_markdown_table(figures_table(timed), _ALIGN_RIGHT))
    if any(len(group.runs) > 1 for group in timed):
        blocks.append(f"{SPREAD_LEGEND}.")
    if comparison and comparison.phases:
        blocks.append(_markdown_table(phase_table(comparison), _ALIGN_RIGHT))
    changes = None if comparison else changes_table(groups)  # a verdict's notes list them
    if changes:
        blocks.append(_markdown_table(changes, _ALIGN_LEFT))
    return "\n\n".join(block for block in blocks if block) + "\n"


def _markdown_verdict(comparison: Comparison) -> list[str]:
    facts = []
    if comparison.job:
        facts.append(f"- Job: {_escape_markdown(comparison.job)}")
    commits = describe_commits(comparison)
    if commits:
        facts.append(f"- Commits: {_escape_markdown(commits)}")
    facts.append(f"- Evidence: {_escape_markdown(comparison.evidence)}.")

    findings = [[finding.name, finding.status, finding.text] for finding in comparison.findings]
    table = _markdown_table([["measure", "verdict", "detail"], *findings], _ALIGN_LEFT)
    return ["\n".join(facts), table, *map(_escape_markdown, comparison.notes)]


def junit_summary(groups: Sequence[RunGroup], comparison: Comparison | None) -> str:
    """A test case per finding, where too noisy to tell counts as skipped; without a comparison, one per job."""
    findings = comparison.findings if comparison else _jobs_as_findings(groups)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name="paddle-trainers bench", tests=str(len(findings)), errors="0"
    )
    if comparison:
        _add_properties(suite, {"job": comparison.job, **_named_commits(comparison)})
    # Test views list the cases of several files together, and most show no properties.
    class_name = _plain(f"bench: {comparison.job}") if comparison and comparison.job else "bench"
    for finding in findings:
        text = _plain(finding.text)
        case = ElementTree.SubElement(suite, "testcase", classname=class_name, name=_plain(finding.name))
        if finding.status != PASS:
            ElementTree.SubElement(case, "failure" if finding.status == REGRESSION else "skipped", message=text)
        ElementTree.SubElement(case, "system-out").text = text
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def describe_commits(comparison: Comparison) -> str:
    """As "base 59fdbc301, candidate 85f887a0e". Empty where neither is known."""
    commits = {
        side: short(commit) + (" with uncommitted edits" if comparison.dirty.get(side) else "")
        for side, commit in comparison.commits.items()
        if commit
    }
    if len(commits) > 1 and len(set(commits.values())) == 1:
        return f"both at {commits.popitem()[1]}"
    return ", ".join(f"{side} {commit}" for side, commit in commits.items())


def _named_commits(comparison: Comparison) -> dict[str, str]:
    return {f"{side}_commit": commit or "" for side, commit in comparison.commits.items()}


def _add_properties(suite: ElementTree.Element, values: Mapping[str, str]) -> None:
    known = {name: value for name, value in values.items() if value}
    if not known:
        return
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in known.items():
        ElementTree.SubElement(properties, "property", name=name, value=_plain(value))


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
