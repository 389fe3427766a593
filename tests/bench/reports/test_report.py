import json
import math
import re
import subprocess
from urllib.parse import unquote

import pytest

from benchmarks.gate_pictures import browser_command
from paddle_trainers.bench.reports.report import write_run_report
from paddle_trainers.bench.reports.samples import best_and_worst
from paddle_trainers.cli.main import main
from tests.bench.fakes import log_text, sample, write_record, write_runs

MARKUP = '</td></title><script>window.ran = 1</script><img src=x onerror="window.ran = 1"> {{ 7 * 7 }} &amp; 今天'
# A page of the test's own that loads the report in a frame, and prints what the browser made of it.
PROBE = """<!doctype html><meta charset="utf-8"><body><iframe src="report.html" width="%d"></iframe><script>
const frame = document.querySelector("iframe");
frame.onload = () => {
  const page = frame.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
  document.body.textContent = encodeURIComponent(JSON.stringify({
    text: page.body.innerText,
    ran: frame.contentWindow.ran ?? 0,
    foreign: all("script, img, link, iframe, [src], [href]").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    charts: Object.fromEntries(all("figure").map((figure) =>
      [figure.querySelector("b").innerText, figure.querySelector("polyline").getBoundingClientRect().width])),
    bars: all(".bar i").map((part) => part.getBoundingClientRect().width / part.parentNode.clientWidth),
    intervals: all(".finding svg").map((plot) =>
      [".mark", ".beyond", ".interval"].map((part) => plot.querySelector(part).getBBox().x)),
  }));
};
</script>"""


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def in_browser(folder, width=1200):
    browser = browser_command(folder / ".profile") or pytest.skip("needs Chromium on PATH")
    (folder / "probe.html").write_text(PROBE % width)
    command = [*browser, "--allow-file-access-from-files", "--dump-dom", (folder / "probe.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(unquote(re.search(r"<body>(\S+)", page)[1].partition("<")[0]))


@pytest.mark.parametrize("width", [1200, 400])
def test_a_browser_draws_a_run_and_shows_users_text_as_text(tmp_path, width):
    write_record(
        tmp_path, [sample(step) for step in range(1, 21)], config={"model_name_or_path": "<b>", MARKUP: MARKUP}
    )
    write_lines(tmp_path / "metrics.jsonl", [{"step": 10, "eval_loss": 1.5}, {"step": 20, "eval_loss": 1.25}])
    (tmp_path / "all_results.json").write_text(json.dumps({"eval_loss": 1.25, "eval_rougel": 0.4321}))
    rows = [{"src": MARKUP, "output": "a\ud800", "tgt": "x" * 5000}, {"src": "q", "output": MARKUP, "tgt": MARKUP}]
    write_lines(tmp_path / "generated_output.json", rows)
    write_run_report(tmp_path)

    seen = in_browser(tmp_path, width)
    assert (seen["ran"], seen["foreign"], seen["overflow"]) == (0, 0, 0)
    assert seen["text"].count(MARKUP) == 3
    assert "0.4321" in seen["text"]
    titles = ["Loss", "Perplexity", "Learning rate", "Gradient norm", "Tokens per second", "Peak memory, MB"]
    assert list(seen["charts"]) == titles
    assert min(seen["charts"].values()) > 200
    assert seen["bars"] == pytest.approx([0.1, 0.3, 0.5, 0.1, 0, 0], abs=0.01)


def test_a_browser_draws_a_regressions_interval_beyond_the_limit(tmp_path):
    write_runs(tmp_path / "base")
    write_runs(tmp_path / "new", reader=0.03)
    main(["bench", "compare", str(tmp_path / "base"), str(tmp_path / "new"), "--output", str(tmp_path / "out")])
    seen = in_browser(tmp_path / "out")
    assert "Regression: step time" in seen["text"]
    (same, limit, slower), (_, memory_limit, memory) = seen["intervals"]
    assert same < limit < slower
    assert memory < memory_limit


def test_rows_are_ranked_by_the_runs_own_metric(tmp_path):
    rows = [{"src": str(count), "output": "A B C D E F G"[: 2 * count], "tgt": "a b c d e f g"} for count in range(7)]
    rows.append({"src": "other reference", "output": "z", "tgt": "y", "references": ["y", "z"]})
    write_lines(tmp_path / "rows", rows)
    ranked = best_and_worst(tmp_path / "rows", {"metric_tokenizer": "legacy", "metric_lowercase": True})
    assert [row.src for row in ranked.best] == ["other reference", "6", "5"]
    assert ranked.best[0].reference == "z"
    assert [row.src for row in ranked.worst] == ["0", "1", "2"]


def test_a_long_run_makes_a_small_page(tmp_path):
    write_record(tmp_path, [sample(step, speed=1 + step % 7) for step in range(1, 100_001)])
    write_lines(tmp_path / "test_output.json", [{"src": "a", "output": "b", "tgt": "b"}] * 100_000)
    page = write_run_report(tmp_path).read_text()
    assert len(page) < 150_000
    assert "evenly spaced among 100,000" in page


def test_a_killed_diverged_run_with_no_record_still_gets_its_curve(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1, "loss": 2.0}, {"step": 2, "loss": math.nan}])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    assert "1 not finite" in write_run_report(tmp_path).read_text()


def test_many_runs_share_one_table(tmp_path, capsys):
    write_runs(tmp_path / "sweep" / "01_ranks=1")
    write_runs(tmp_path / "sweep" / "02_ranks=2", [2, 2])
    (tmp_path / "old.log").write_text(log_text(0.4))
    paths = [str(tmp_path / "sweep"), str(tmp_path / "old.log")]
    assert main(["bench", "report", *paths, "--output", str(tmp_path / "out")]) == 0
    rows = [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[3:6]]
    assert [row[:2] for row in rows] == [["ranks=1", "4"], ["ranks=2", "2"], ["old.log", "1"]]
    assert rows[1][2:5] == ["2,000", "40", "200"]
