"""`bench record` and `bench history`, and the file between them."""

import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from benchmarks import drift_simulated as simulated
from paddle_trainers.bench.history.file import append_entries, read_history
from paddle_trainers.cli.main import main
from tests.bench.fakes import log_text, write_runs
from tests.bench.repositories import commit, git

SAMPLE = Path(__file__).parents[1] / "format_1/history.jsonl"
HISTORY = Path("history.jsonl")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(*arguments):
    return main(["bench", "record", *map(str, arguments), "--history", str(HISTORY)])


def history(*flags):
    return main(["bench", "history", str(HISTORY), *flags])


def lines():
    return [json.loads(line) for line in HISTORY.read_text().splitlines()]


def compare(name, ratio, *, machine_speed=1.0, **changes):
    speeds = machine_speed * np.array([0.998, 1, 1.002, 1])
    write_runs(Path(name, "old"), speeds)
    write_runs(Path(name, "new"), speeds * ratio, **changes)
    return main(["bench", "compare", f"{name}/old", f"{name}/new", "--output", name])


def commits(base, candidate):
    return "--base-commit", f"{base:09d}".ljust(40, "0"), "--commit", f"{candidate:09d}".ljust(40, "0")


def simulated_results(count):
    return simulated.comparisons([1] * count, 0.01, np.random.default_rng(0))


def test_five_passing_changes_are_found_across_runners_and_can_be_accepted(capsys):
    for number, machine_speed in enumerate([1, 1, 3, 0.5, 0.5]):
        assert compare(f"r{number}", 1.04, machine_speed=machine_speed) == 0
        assert record(f"r{number}", *commits(number, number + 1)) == 0
    assert lines()[2]["base"]["figures"]["step_ms"]["value"] == pytest.approx(300, rel=1e-3)
    assert lines()[2]["ratios"]["step time"]["value"] == pytest.approx(1.04)
    assert history() == 1
    assert re.search(r"drift +step time: \+21.7% .* from 000000000 to 000000005", capsys.readouterr().out)
    assert history("--tolerance", "25%") == 0
    assert [history("--accept"), history(), history("--accept")] == [0, 0, 0]
    assert [line["kind"] for line in lines()] == ["result"] * 5 + ["accepted"]


def test_memory_drifts_too(capsys):
    for number in range(3):
        assert compare(f"r{number}", 1, peak_memory_mb=1040.0) == 0
        record(f"r{number}", *commits(number, number + 1))
    assert [history(), history("--memory-tolerance", "15%")] == [1, 0]
    assert "bench bisect 000000000 000000003 --candidate COMMAND --measure memory" in capsys.readouterr().out


def test_the_output_of_ab_names_its_job_and_both_commits(capsys):
    git("init")
    base = commit("steps.txt", log_text(0.1))
    candidate = commit("steps.txt", log_text(0.2))
    assert main(["bench", "ab", "--base-ref", base, "--candidate", "cat steps.txt", "--in-turns"]) == 1
    assert record("bench-results") == 0
    (line,) = lines()
    assert (line["job"], line["base"]["commit"], line["candidate"]["commit"]) == ("cat steps.txt", base, candidate)
    assert history("--tolerance", "20%") == 1
    hint = f"bench bisect {base[:9]} {candidate[:9]} --candidate 'cat steps.txt' --tolerance 20%\n"
    assert hint in capsys.readouterr().out


def test_uncommitted_edits_are_not_taken_for_the_commit_under_them(capsys):
    git("init")
    base = commit("steps.txt", log_text(0.1))
    commit("other", "")
    Path("steps.txt").write_text(log_text(0.2))
    main(["bench", "ab", "--base-ref", base, "--candidate", "cat steps.txt", "--in-turns", "--output", "out"])
    assert Path("out/summary.md").read_text().count("with uncommitted edits") == 1
    assert record("out") == 0
    (line,) = lines()
    assert (line["base"]["dirty"], line["candidate"]["dirty"]) == (False, True)
    assert "judged alone" in capsys.readouterr().err


def test_a_ratios_error_is_the_gates_or_else_no_smaller():
    compare("results", 1.04)
    path = Path("results/comparison.json")
    stored = json.loads(path.read_text())
    record("results")
    error, *_ = [finding.pop("standard_error") for finding in stored["findings"]]
    path.write_text(json.dumps(stored))  # as release 0.1.0 wrote it
    record("results", "--job", "older")
    new, old = (line["ratios"]["step time"]["standard_error"] for line in lines())
    assert new == pytest.approx(error, abs=1e-6)
    assert new < old < 2 * new


def test_squashed_pull_requests_are_chained_and_refused_ones_are_not(capsys):
    git("init")
    main_commit = commit("code", "first")
    for number in range(3):
        for name, ratio in (("merged", 1.04), ("refused", 1.5))[: 3 - number]:
            git("checkout", "--detach", main_commit)
            candidate = commit("code", f"{name} {number}")
            compare(f"{name}{number}", ratio)
            record(f"{name}{number}", "--base-commit", main_commit, "--commit", candidate)
        git("checkout", "--detach", main_commit)
        Path("code").write_text(f"merged {number}")
        git("commit", "-am", "Squashed")
        main_commit = git("rev-parse", "HEAD")
    capsys.readouterr()
    assert history() == 1
    printed = capsys.readouterr().out
    assert "step time: +12.5%" in printed and "Gaps" not in printed


def test_each_variant_of_a_sweep_and_each_workload_is_a_series(capsys):
    write_runs(Path("sweep/01_threads=1"))
    write_runs(Path("sweep/02_threads=2"), [0.5, 0.5])
    write_runs(Path("other"), [3], record={"workload": {"dtype": "bf16"}})
    assert record("sweep", "other/run-01", "sweep/01_threads=1/run-01") == 0
    assert sorted(line["job"] for line in lines()) == ["tiny", "tiny", "tiny, threads=1", "tiny, threads=2"]
    capsys.readouterr()
    assert history() == 0
    assert capsys.readouterr().out.count("1 result with no base") == 4
    assert history("--job", "=2") == 0
    assert "threads=1" not in capsys.readouterr().out
    assert history("--job", "threads") == 2


def test_a_result_counts_once_wherever_it_lies(capsys):
    compare("first", 1.04)
    assert record("first", "first") == 0
    Path("first").rename("moved")
    assert record("moved/comparison.json") == 0
    assert len(lines()) == 1
    assert capsys.readouterr().out.count("already recorded") == 2


def test_runs_beside_comparisons_are_not_left_out_in_silence(capsys):
    compare("all/compared", 1)
    write_runs(Path("all/only runs"))
    assert record("all") == 0
    assert "only runs is left out" in capsys.readouterr().err


def test_concurrent_jobs_lose_and_repeat_nothing():
    results = simulated_results(40)
    start = threading.Barrier(8)

    def job(number):
        start.wait()
        for result in results[number % 4 :: 4]:
            append_entries(HISTORY, [result])

    jobs = [threading.Thread(target=job, args=[number]) for number in range(8)]
    for thread in jobs:
        thread.start()
    for thread in jobs:
        thread.join()
    assert sorted(line["id"] for line in lines()) == sorted(result.id for result in results)
    assert list(Path().iterdir()) == [HISTORY]


@pytest.mark.parametrize("whole_lines", [0, 2])
def test_a_cut_last_line_loses_nothing_else(capsys, whole_lines):
    results = simulated_results(4)
    append_entries(HISTORY, results[: whole_lines + 1])
    HISTORY.write_bytes(HISTORY.read_bytes()[:-30])
    assert read_history(HISTORY) == results[:whole_lines]
    assert f"line {whole_lines + 1}" in capsys.readouterr().err
    append_entries(HISTORY, results)
    assert read_history(HISTORY) == results


def test_two_branches_of_a_history_merge():
    results = simulated_results(5)
    git("init")
    commit(".gitattributes", f"{HISTORY} merge=union\n")
    append_entries(HISTORY, results[:1])
    start = commit(HISTORY.name, HISTORY.read_text())
    append_entries(HISTORY, [results[4], results[1], results[2]])
    theirs = commit(HISTORY.name, HISTORY.read_text())
    git("checkout", "--detach", start)
    append_entries(HISTORY, [results[2], results[3]])
    commit(HISTORY.name, HISTORY.read_text())
    git("merge", theirs)
    assert read_history(HISTORY) == results


@pytest.mark.parametrize(
    ("content", "says"),
    [('{"step": 1}\n', "not a history"), ("my notes", "not a history"), ('{"format_version": 2}\n', "Upgrade")],
)
def test_another_file_is_never_appended_to(capsys, content, says):
    write_runs(Path("runs"))
    HISTORY.write_text(content)
    assert [record("runs"), history()] == [2, 2]
    assert capsys.readouterr().err.count(says) == 2
    assert HISTORY.read_text() == content


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["runs", "missing"], "does not exist"),
        (["runs", "--commit", "nowhere"], "not a commit"),
        (["runs", *commits(1, 2)], "is for comparisons"),
        (["unfinished"], "did not finish"),
        (["mixed"], "mixes runs"),
    ],
)
def test_bad_input_records_nothing(capsys, arguments, says):
    for folder in ("runs", "unfinished/base", "unfinished/candidate", "mixed"):
        write_runs(Path(folder), [1, 1])
    write_runs(Path("mixed"), [1], record={"threads": 8})
    assert record(*arguments) == 2
    assert says in capsys.readouterr().err
    assert not HISTORY.exists()


def test_users_text_stays_text(capsys):
    compare("results", 1.5)
    record("results", "--job", "<script>alert(1)</script>\x1b[2J")
    assert history("--output", "page") == 1
    page = Path("page/history.html").read_text()
    assert "&lt;script&gt;" in page and "<svg" in page
    assert not re.search(r"<script|href=|src=", page)
    assert "\x1b" not in capsys.readouterr().out


def test_the_sample_of_format_1_is_read_without_paddle():
    code = "import sys; from paddle_trainers.cli.main import main; print(main(sys.argv[1:]), 'paddle' in sys.modules)"
    command = [sys.executable, "-c", code, "bench", "history", SAMPLE]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    assert "step time: +21.7%" in done.stdout  # and not the 30% before it, which was accepted
    assert done.stdout.endswith("1 False\n")
