"""`bench compare`, through the command, with the files that it writes."""

import json
import math
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from paddle_trainers.cli.main import main
from tests.bench.fakes import log_text, write_runs


@pytest.fixture
def judge(tmp_path, capsys):
    """Compare plain runs with runs that have the given changes. Returns the exit status and all that was printed."""
    write_runs(tmp_path / "base")

    def run(*flags, **changes):
        write_runs(tmp_path / "new", **changes)
        status = main(["bench", "compare", str(tmp_path / "base"), str(tmp_path / "new"), *map(str, flags)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("flags", "changes", "status", "says"),
    [
        ([], {}, 0, "ratio 1.000"),
        ([], {"reader": 0.013}, 0, "ratio 1.030"),
        ([], {"reader": 0.03}, 1, "Moved: reader (+20.0 ms)."),
        ([], {"optimizer": 0.03, "forward": 0.06}, 1, "Moved: forward (+30.0 ms), optimizer (+20.0 ms)."),
        ([], {"backward": 0.02}, 0, "Moved: backward (-30.0 ms)."),
        (["--tolerance", "25%"], {"reader": 0.03}, 0, "limit 1.250"),
        (["--tolerance", "0.01"], {"reader": 0.013}, 1, "limit 1.010"),
        ([], {"speeds": [0.8, 1.0, 1.3]}, 3, "runs a side"),
        ([], {"peak_memory_mb": 1200.0}, 1, "Regression: peak memory"),
        (["--memory-tolerance", "0.3"], {"peak_memory_mb": 1200.0}, 0, "1,000 -> 1,200 MB"),
        ([], {"backward": 0.02, "loss": 0.5}, 1, "Regression: loss"),
        (["--loss-tolerance", "inf"], {"loss": 0.5}, 0, ", no limit."),
        ([], {"loss": math.nan}, 1, "loss is not finite at step 1"),
        ([], {"record": {"config": {"fast_path": False}}}, 0, "fast_path: true -> false"),
        ([], {"record": {"workload": {"model": {"hidden_size": 32}}}}, 2, "model.hidden_size: 16 -> 32"),
        ([], {"record": {"workload": {"model": {"hidden_size": 16, "bias": True}}}}, 2, "model.bias: null -> true"),
        ([], {"record": {"threads": 4}}, 2, "threads: 2 -> 4"),
        ([], {"record": {"threads": 4}, "rows": 4}, 2, "pass --allow avg_samples --allow threads."),
        (["--allow", "threads"], {"record": {"threads": 4}}, 0, "Allowed to differ: threads"),
        ([], {"rows": 4}, 2, "avg_samples: 8.0 -> 4.0"),
        ([], {"record": {"counted_work": {"steps": 12}}}, 2, "bench count"),
        (["--skip-steps", "9"], {}, 2, "too few steps: 3 after 9"),
        (["--tolerance", "5"], {}, 2, "nor a percentage"),
    ],
)
def test_verdicts(judge, flags, changes, status, says):
    found, printed = judge(*flags, **changes)
    assert says in printed
    assert found == status


def test_another_machine_is_named(judge, monkeypatch):
    monkeypatch.setattr("paddle_trainers.bench.records.environment._cpu_model", lambda: "Abacus")
    status, printed = judge()
    assert status == 2
    assert '-> "Abacus"' in printed
    assert judge("--allow", "machine")[0] == 0


def test_a_fault_of_our_own_does_not_exit_as_a_regression(judge, monkeypatch):
    monkeypatch.setattr("paddle_trainers.api.bench.compare", lambda *_: 1 / 0)
    assert judge()[0] == 2


def test_plain_logs_name_the_reader_and_refuse_a_short_run(tmp_path, capsys):
    old = tmp_path / "old.log"
    new = tmp_path / "new.log"
    old.write_text("".join(log_text(seconds) for seconds in (0.1, 0.101, 0.099)))
    new.write_text("".join(log_text(seconds, reader=0.051) for seconds in (0.15, 0.151, 0.149)))
    assert main(["bench", "compare", str(old), str(new)]) == 1
    assert "Moved: reader (+50.0 ms)" in capsys.readouterr().out
    new.write_text(log_text(steps=9))
    assert main(["bench", "compare", str(old), str(new)]) == 2
    assert "10 from 3 to 12 and 7 from 3 to 9" in capsys.readouterr().err


def test_files_for_other_tools(judge, tmp_path):
    out = tmp_path / "out"
    judge("--output", out, "--allow", "ranks", speeds=[1.99, 2, 2.01], rows=16, record={"ranks": 2})

    def read(name):
        return json.loads((out / name).read_text())

    [suite] = ElementTree.parse(out / "junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert [case.get("name") for case in suite.iter("testcase") if case.find("failure") is not None] == ["step time"]
    assert (out / "summary.md").read_text().startswith("### Regression: step time")
    assert read("comparison.json")["verdict"] == "regression"
    speed = {entry["name"]: entry["value"] for entry in read("github-speed.json")}
    assert speed == pytest.approx({"tiny tokens_per_second": 2000, "tiny ips": 40}, rel=1e-3)
    assert [(entry["unit"], entry["value"]) for entry in read("github-memory.json")] == [("peak MB", 1000)]
    ips = read("bencher.json")["tiny"]["ips"]
    assert 39 < ips["lower_value"] < ips["value"] < ips["upper_value"] < 41
    tipc = read("tipc.json")
    assert (tipc["ips"], tipc["device_num"], tipc["fp_item"]) == (pytest.approx(80, rel=1e-3), "N1C2", "fp32")
    assert tipc["convergence_value"] == pytest.approx(1 + 4 / 12)

    page = (out / "report.html").read_text()
    assert main(["bench", "report", str(out), "--output", str(tmp_path / "again")]) == 0
    assert (tmp_path / "again" / "report.html").read_text() == page


def test_users_text_stays_text_in_the_terminal_markdown_and_xml(judge, tmp_path):
    text = "a|b <img> [x](y)\x1b[2J\n@team\ud800\uffff"
    _, printed = judge("--output", tmp_path / "out", record={"config": {"fast_path": text, "model_name_or_path": text}})
    summary = (tmp_path / "out" / "summary.md").read_text()
    assert r"a\|b \<img\> \[x\](y)" in summary
    assert "@team" not in summary
    assert "\x1b" not in printed + summary
    (tmp_path / "new").rename(tmp_path / "<a>\x1b\uffff\udcff")
    assert main(["bench", "report", str(tmp_path / "<a>\x1b\uffff\udcff"), "--output", str(tmp_path / "out")]) == 0
    assert ElementTree.parse(tmp_path / "out" / "junit.xml").find("*/testcase").get("name").startswith("<a>")


def test_reading_results_imports_neither_paddle_nor_scipy_stats(tmp_path):
    write_runs(tmp_path / "runs")
    script = (
        "import sys; from paddle_trainers.cli.main import main;"
        "assert main(['bench', 'compare', 'runs', 'runs', '--output', 'out']) == 0;"
        "assert not {'paddle', 'scipy.stats'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
