"""The action's first step: runs the gate, and records what came of it."""

import hashlib
import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from bench_command import bench_command
from runner import ERROR_FILE, GateError, plain_output, read_input, set_output

_VERDICTS = {0: "pass", 1: "regression", 3: "unclear"}
_JOB_INPUTS = ("command", "config", "settings", "baseline", "base-ref", "arguments", "working-directory")


class Cancelled(Exception):
    """The workflow was cancelled or ran out of time."""


def main() -> int:
    results = Path(tempfile.mkdtemp(prefix="performance-gate-", dir=os.environ["RUNNER_TEMP"])) / "results"
    _name_the_job()
    set_output("results", str(results))
    try:
        verdict = _run_gate(results)
    except GateError as error:
        results.with_name(ERROR_FILE).write_text(str(error), encoding="utf-8", errors="replace")
        verdict = "error"
    except Cancelled:
        return 130
    set_output("verdict", verdict)
    return 0


def _name_the_job() -> None:
    """The key is the same from one push to the next, and differs between the gated jobs of a pull request."""
    name = read_input("name")
    matrix = json.loads(os.environ.get("GATE_MATRIX") or "null") or {}
    job = [name, bool(read_input("baseline"))] if name else [read_input(each) for each in _JOB_INPUTS]
    identity = json.dumps([os.environ["GITHUB_WORKFLOW"], os.environ["GITHUB_JOB"], matrix, job], sort_keys=True)
    key = hashlib.sha256(identity.encode()).hexdigest()[:12]

    # Never the command, which may hold a secret. The gate's own summary names it without those.
    title = name or read_input("config") or os.environ["GITHUB_JOB"]
    slug = re.sub(r"[^\w.]+", "-", title, flags=re.ASCII).strip("-")[:60]
    if matrix:
        title += f" ({', '.join(str(value) for value in matrix.values())})"
    set_output("key", key)
    set_output("title", title)
    set_output("artifact", f"performance-{slug}-{key}")


def _run_gate(results: Path) -> str:
    folder = read_input("working-directory") or "."
    if not os.path.isdir(folder):
        raise GateError(f"The input working-directory names {folder}, which is not a folder. Check the path.")
    os.chdir(folder)
    status, errors = _run(bench_command(results))

    # A Python that cannot even start the gate also exits with 1.
    comparison_file = results / "comparison.json"
    if status not in _VERDICTS or not comparison_file.is_file():
        raise GateError(errors.strip() or f"The gate ended with exit status {status} and no verdict. See the log.")
    for finding in json.loads(comparison_file.read_bytes())["findings"]:
        if finding["name"] == "step time":
            set_output("ratio", f"{finding['ratio']:.4f}")
    return _VERDICTS[status]


def _run(command: list[str]) -> tuple[int, str]:
    """The exit status, and what went to stderr. A signal is passed on, so that the gate stops its jobs."""
    signals: list[int] = []
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as stderr, plain_output():
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=stderr)

        def stop(number: int, _frame: object) -> None:
            if not signals:  # a second one would interrupt the gate's cleaning up
                process.terminate()
            signals.append(number)

        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)
        status = process.wait()
        stderr.seek(0)
        errors = stderr.read()
        print(errors, end="")
    if signals:
        raise Cancelled
    return status, errors


if __name__ == "__main__":
    raise SystemExit(main())
