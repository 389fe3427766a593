"""`bench bisect` in scratch repositories whose job prints a committed log."""

import itertools
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from paddle_trainers.bench.git import commits_between
from paddle_trainers.bench.launch.base_tree import check_out_base
from paddle_trainers.bench.launch.bisect import search
from paddle_trainers.cli.main import main
from tests.bench.fakes import log_text, step_line
from tests.bench.repositories import commit, git

BROKEN = "echo it does not build; exit 1"


def job(seconds):
    return f"echo '{log_text(seconds)}'"


def noisy_job(counter):
    return f"if rm {counter}; then {job(0.05)}; else touch {counter}; {job(0.2)}; fi"


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    for name in ("project", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    git("init")


def commit_jobs(*scripts):
    return [commit("job.sh", script) for script in scripts]


def bisect(good, bad, *flags):
    job_flags = ["--candidate", "sh job.sh", "--max-runs", "3", "--in-turns"]
    return main(["bench", "bisect", good, bad, *job_flags, "--output", "../out", *flags])


def suspects():
    return json.loads(Path("../out/bisect.json").read_text())["suspects"]


def left_behind():
    return [*git("worktree", "list").splitlines()[1:], *Path("../temporary").iterdir()]


def test_the_search_names_every_commit_that_could_be_the_first_and_no_other():
    count = 8
    for first_bad, unclear in itertools.product(range(1, count), itertools.product([False, True], repeat=count - 2)):
        truth = ["pass"] * first_bad + ["regression"] * (count - first_bad)
        seen = ["unclear" if hidden else verdict for verdict, hidden in zip(truth, [0, *unclear, 0], strict=True)]
        last_good = max(place for place, verdict in enumerate(seen) if verdict == "pass")
        assert search(count, seen.__getitem__).places == range(last_good + 1, seen.index("regression") + 1)


@pytest.mark.parametrize("first_bad", [1, 337, 1000])
def test_the_search_halves(first_bad):
    tried = []
    found = search(1001, lambda place: tried.append(place) or ("pass" if place < first_bad else "regression"))
    assert (list(found.places), len(tried) <= math.ceil(math.log2(1000))) == ([first_bad], True)


def test_the_slow_commit_is_found_and_the_users_work_is_untouched(capsys):
    commits = commit_jobs(job(0.1), job(0.104), job(0.108), BROKEN, job(0.2))
    git("bisect", "start", "--no-checkout", commits[-1], commits[0])
    Path("job.sh").write_text("staged")
    git("add", "job.sh")
    Path("job.sh").write_text("edited")
    kept = [Path(name) for name in ("job.sh", ".git/index", ".git/HEAD", ".git/BISECT_LOG", ".git/BISECT_HEAD")]
    before = [path.read_bytes() for path in kept]

    assert bisect(commits[0], "HEAD") == 0
    assert suspects() == [commits[2]]
    printed = capsys.readouterr().out
    assert "+8.0% against GOOD, and about +3.8% against the commit before" in printed
    assert f"bench bisect {commits[2][:9]} {commits[4][:9]} --candidate 'sh job.sh'\n" in printed
    assert [path.read_bytes() for path in kept] == before
    assert left_behind() == []
    assert main(["bench", "record", "../out", "--history", "../history.jsonl"]) == 0


def test_commits_that_fail_or_are_noisy_stay_suspects(capsys, tmp_path):
    commits = commit_jobs(job(0.1), BROKEN, noisy_job(tmp_path / "counter"), job(0.2))
    assert bisect(commits[0], "HEAD") == 3
    assert suspects() == commits[1:]
    printed = capsys.readouterr().out
    assert "it does not build" in printed and "too noisy" in printed


@pytest.mark.parametrize(("bad", "status"), [(job(0.102), 1), (BROKEN, 2), (noisy_job("counter"), 3)], ids=range(3))
def test_bad_must_be_a_regression_first(bad, status):
    commits = commit_jobs(job(0.1), job(0.2), bad)
    assert bisect(commits[0], "HEAD") == status
    assert [folder.name for folder in Path("../out").glob("0*")] == [f"01-{commits[-1][:9]}"]
    assert left_behind() == []


def test_only_the_chosen_measure_counts():
    def memory_job(seconds, megabytes, loss):
        lines = [f"{step_line(step, seconds, loss=loss)}, max_mem_allocated: {megabytes} MB" for step in range(1, 9)]
        return "".join(f"echo '{line}'\n" for line in lines)

    commits = commit_jobs(memory_job(0.1, 100, 2), memory_job(0.2, 100, 3), memory_job(0.2, 150, 3))
    assert bisect(commits[0], "HEAD", "--measure", "memory") == 0
    assert suspects() == commits[2:]


def test_a_merged_branch_counts_as_its_merge():
    fork = commit("a", "0")
    branch = commit("b", "1")
    git("checkout", "--detach", fork)
    good = commit("a", "1")
    git("merge", branch)
    merge = git("rev-parse", "HEAD")
    assert commits_between(Path(), good, merge) == [good, merge]
    assert commits_between(Path(), branch, merge) == [branch, merge]
    assert commits_between(Path(), fork, merge) == [fork, good, merge]
    assert commits_between(Path(), branch, good) == []


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["HEAD", "HEAD^"], "earlier commit first"),
        (["HEAD", "HEAD"], "are both"),
        (["nowhere", "HEAD"], "GOOD 'nowhere' is not a commit"),
        (["HEAD^", "HEAD", "--tolerance", "inf"], "no commit is slow"),
    ],
)
def test_bad_input_runs_nothing(capsys, arguments, says):
    commit_jobs(job(0.1), job(0.2))
    assert bisect(*arguments) == 2
    assert says in capsys.readouterr().err
    assert not Path("../out").exists()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_no_worktree_stays_whatever_ends_the_search(tmp_path, ending):
    commit_jobs(job(0.1), job(0.2))
    started = tmp_path / "started"
    flags = ["--candidate", f"touch {started}; sleep 20", "--output", "../out"]
    with subprocess.Popen([sys.executable, "-m", "paddle_trainers", "bench", "bisect", "HEAD^", "HEAD", *flags]) as run:
        while not started.exists() and run.poll() is None:
            time.sleep(0.02)
        with check_out_base("HEAD"):
            assert len(git("worktree", "list").splitlines()) == 4  # those in use are left alone
        run.send_signal(ending)
    if ending == signal.SIGKILL:
        with check_out_base("HEAD"):  # as the next command does
            pass
    assert left_behind() == []


def test_the_index_that_a_git_hook_names_is_untouched(monkeypatch):
    commit_jobs(job(0.1), job(0.2))
    before = Path(".git/index").read_bytes()
    monkeypatch.setenv("GIT_INDEX_FILE", os.path.abspath(".git/index"))
    with check_out_base("HEAD^"):
        assert Path(".git/index").read_bytes() == before
