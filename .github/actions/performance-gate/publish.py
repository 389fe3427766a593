"""The action's last step: writes the summary and the comment, and fails the check if the verdict says so."""

import http.client
import os
import re
import urllib.error
from pathlib import Path

from comment import Comments
from runner import ERROR_FILE, add_summary, annotate, event_field, read_input, set_output

_MAX_SUMMARY_LENGTH = 60_000  # a comment holds 65,536 characters
_MAX_ERROR_LENGTH = 8_000
_UNFINISHED = "The gate was stopped before its verdict. If the job ran out of time, lower the input max-seconds."


def main() -> int:
    verdict = os.environ["GATE_VERDICT"]
    title = os.environ["GATE_TITLE"] or os.environ["GITHUB_JOB"]
    results = Path(os.environ["GATE_RESULTS"])
    heading = f"**Performance gate:** {_code(title)}"

    if not verdict:  # a newer push may have cancelled this run, so the comment is left to that one
        add_summary(_page(heading, "### No verdict", _UNFINISHED))
        annotate("error", f"{title}: {_UNFINISHED}")
        return 1
    if verdict == "error":
        error = results.with_name(ERROR_FILE).read_text("utf-8")[-_MAX_ERROR_LENGTH:]
        failed = "### No verdict: the gate or the job failed"
        add_summary(_page(heading, failed, _code_block(error)))
        # GitHub hides secrets in logs and summaries, but not in comments.
        _comment(_page(heading, failed, "The summary of the run has the error."))
        annotate("error", f"{title}: {error}")
        return 1

    fails = verdict == "regression" or (verdict == "unclear" and read_input("fail-on-noise") == "true")
    summary = (results / "summary.md").read_text("utf-8")[:_MAX_SUMMARY_LENGTH].strip()
    warning = _noise_warning(fails) if verdict == "unclear" else ""
    page = _page(heading, warning, summary)
    add_summary(page)
    _comment(page)
    if verdict != "pass":
        headline = summary.partition("\n")[0].removeprefix("### ")
        annotate("error" if fails else "warning", f"{title}: {headline}. The summary has the figures.")
    return 1 if fails else 0


def _noise_warning(fails: bool) -> str:
    outcome = "fails" if fails else "passes only because `fail-on-noise` is false"
    return (
        f"> [!WARNING]\n> Too noisy to tell: a regression was neither found nor ruled out, and this check {outcome}. "
        "Run it again, or raise `max-seconds` or `tolerance`."
    )


def _page(*blocks: str) -> str:
    run = f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}/actions/runs"
    links = [f"[The run]({run}/{os.environ['GITHUB_RUN_ID']})"]
    artifact = os.environ["GATE_ARTIFACT_URL"]
    if artifact:
        links.append(f"[Report and logs]({artifact})")
    head = event_field("pull_request", "head", "sha")
    if head:
        links.append(f"for {head[:9]}")
    return "\n\n".join(block for block in (*blocks, " · ".join(links)) if block)


def _comment(text: str) -> None:
    """A comment that cannot be written never fails the check."""
    number = event_field("pull_request", "number")
    if read_input("comment") != "true" or not number:
        return
    try:
        set_output("comment-url", Comments(number, read_input("token")).keep(os.environ["GATE_KEY"], text))
    except urllib.error.HTTPError as error:
        is_fork = event_field("pull_request", "head", "repo", "full_name") != os.environ["GITHUB_REPOSITORY"]
        is_refusal = error.code in (401, 403, 404)
        if is_refusal and is_fork:
            annotate("notice", "No comment was written, since a fork's token can only read. See the summary.")
        else:
            advice = " Give the job `pull-requests: write`, or set `comment: false`." if is_refusal else ""
            annotate("warning", f"No comment was written: GitHub answered {error.code}.{advice}")
    except (OSError, ValueError, http.client.HTTPException) as error:
        annotate("warning", f"No comment was written: GitHub's API gave no usable answer ({type(error).__name__}).")


def _code(text: str) -> str:
    fence = _fence(text, 1)
    return f"{fence} {' '.join(text.split())} {fence}"


def _code_block(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    """More backticks than the text has in a row, so that it stays text."""
    longest = max((len(run) for run in re.findall("`+", text)), default=0)
    return "`" * max(longest + 1, shortest)


if __name__ == "__main__":
    raise SystemExit(main())
