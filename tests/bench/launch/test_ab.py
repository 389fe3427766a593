"""`bench ab` on real processes that print step lines."""

import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from paddle_trainers.bench.launch import process_tree
from paddle_trainers.bench.launch.base_tree import check_out_base
from paddle_trainers.cli.main import main
from tests import planted
from tests.bench.fakes import log_text, step_line, write_runs
from tests.bench.repositories import git

PYTHON = shlex.quote(sys.executable)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fast.log").write_text(log_text(0.1))
    Path("slow.log").write_text(log_text(0.2))


def ab(base, candidate, *flags):
    return main(["bench", "ab", "--base", base, "--candidate", candidate, "--output", "out", *flags])


@pytest.mark.parametrize(("candidate", "status"), [("cat fast.log", 0), ("cat slow.log >&2", 1)])
def test_any_command_that_prints_the_step_line(candidate, status):
    assert ab("cat fast.log", candidate) == status
    assert len(list(Path("out/candidate").iterdir())) == 3
    assert ("The base ran: cat fast.log" in Path("out/summary.md").read_text()) == (status == 1)
    assert main(["bench", "compare", "out/base", "out/candidate"]) == status


def test_a_jobs_own_record_is_preferred_to_its_log(capsys):
    write_runs(Path("old"), [1])
    write_runs(Path("new"), [1], optimizer=0.05)
    command = 'cat fast.log; cp {}/run-01/benchmark.json "$PADDLE_TRAINERS_BENCHMARK_FILE"'
    assert ab(command.format("old"), command.format("new")) == 1
    assert "Moved: optimizer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("candidate", "says"),
    [
        ("cat fast.log; echo out of memory; exit 1", "out of memory"),
        ("no-such-program-here", "exit status 127"),
        ("echo done", "no step line"),
        ("head -n 4 fast.log", "too few steps"),
        ("cat fast.log fast.log", "holds 2 runs"),
    ],
)
def test_a_bad_job_stops_the_comparison_at_once(capsys, candidate, says):
    assert ab("cat fast.log", candidate) == 2
    assert says in capsys.readouterr().err
    assert not Path("out/base/run-02").exists()


def test_a_job_with_one_step_line_is_told_of_logging_steps(capsys):
    ab("tail -n 1 fast.log", "tail -n 1 fast.log")
    assert "only one step line, where logging_steps=1" in capsys.readouterr().out


def test_a_failed_job_is_not_judged_later_either():
    write_runs(Path("old"), [1])
    assert (
        ab("cat fast.log", 'cat fast.log; cp old/run-01/benchmark.json "$PADDLE_TRAINERS_BENCHMARK_FILE"; false') == 2
    )
    assert main(["bench", "compare", "out/base", "out/candidate"]) == 2


@pytest.mark.parametrize(
    "child", ["sleep 60", "setsid sh -c 'trap \"\" TERM; exec sleep 60'"], ids=["a child", "a rank in mid-step"]
)
def test_a_job_that_hangs_is_stopped_with_its_children(capsys, monkeypatch, child):
    monkeypatch.setattr(process_tree, "_GRACE_SECONDS", 0.5)
    assert ab(f"{child} & echo $! > child; wait", "true", "--timeout", "1") == 2
    assert "--timeout 1" in capsys.readouterr().err
    child = int(Path("child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("ending", "status"), [("true", 0), ("false", 2)])
def test_secrets_that_a_job_prints_are_not_kept(capsys, monkeypatch, ending, status):
    planted.plant_variables(monkeypatch)
    Path("mark").write_text(planted.MARK)
    command = f"cat fast.log; env | grep -f mark; echo --wandb_api_key {planted.WANDB_KEY} && {ending}"
    assert ab(command, command) == status
    assert "HF_TOKEN=***" in Path("out/base/run-01/job.log").read_text()
    assert planted.files_with_secrets(Path("out")) == []
    assert planted.MARK not in "".join(capsys.readouterr())


def test_earlier_results_are_kept(capsys):
    Path("out").mkdir()
    Path("out/mine").touch()
    assert ab("cat fast.log", "cat fast.log") == 2
    assert "not empty" in capsys.readouterr().err


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A committed package that takes 0.1 s a step, 0.2 s in the working tree, and reads untracked data."""
    root = tmp_path / "project"
    (root / "lib/speed").mkdir(parents=True)
    (root / "jobs").mkdir()
    monkeypatch.chdir(root)
    line = step_line(1, 0.5).replace("step 1", "step {step}").replace("0.50000", "{SECONDS * FACTOR}")
    Path("lib/speed/__init__.py").write_text("SECONDS = 0.1\n")
    Path("jobs/train.py").write_text(
        f"from speed import SECONDS\nFACTOR = 1\nopen('data.txt')\nfor step in range(1, 10): print(f'{line}')\n"
    )
    git("init")
    git("add", ".")
    git("commit", "-m", "Base")
    Path("lib/speed/__init__.py").write_text("SECONDS = 0.2\n")
    Path("jobs/data.txt").write_text("kept")
    monkeypatch.chdir(root / "jobs")
    # As an editable install does, this leads every Python back to the checkout.
    monkeypatch.setenv("PYTHONPATH", str(root / "lib"))
    return root


def test_base_ref_imports_the_old_commits_code(checkout):
    assert main(["bench", "ab", "--base-ref", "HEAD", "--candidate", f"{PYTHON} train.py", "--output", "out"]) == 1
    assert json.loads(Path("out/comparison.json").read_text())["findings"][0]["ratio"] == pytest.approx(2)
    assert len(git("worktree", "list").splitlines()) == 1
    assert Path("data.txt").read_text() == "kept"


def test_base_ref_runs_the_old_script_when_given_its_full_path(checkout):
    script = checkout / "jobs/train.py"
    script.write_text(script.read_text().replace("FACTOR = 1", "FACTOR = 3"))
    assert main(["bench", "ab", "--base-ref", "HEAD", "--candidate", f"{PYTHON} {script}", "--output", "out"]) == 1
    assert json.loads(Path("out/comparison.json").read_text())["findings"][0]["ratio"] == pytest.approx(6)


@pytest.mark.parametrize(
    ("written", "led"),
    [
        ("$WORKSPACE/jobs/train.py", "{tree}/jobs/train.py"),
        ('--config="${WORKSPACE}/job.json"', '--config="{tree}/job.json"'),
        ("$SCRIPT", "{tree}/jobs/train.py"),
        ("cd ~/project && $HOME/project/run", "cd {tree} && {tree}/run"),
        ("~/link/jobs/train.py", "{tree}/jobs/train.py"),
        ("~/project-data $HOME $PWD/train.py $UNSET/a s3://a/b a/b /", None),
    ],
)
def test_every_spelling_of_the_checkout_leads_to_the_base(checkout, monkeypatch, written, led):
    variables = {"HOME": checkout.parent, "WORKSPACE": checkout, "PWD": checkout, "SCRIPT": checkout / "jobs/train.py"}
    for name, path in variables.items():
        monkeypatch.setenv(name, str(path))
    (checkout.parent / "link").symlink_to(checkout)
    with check_out_base("HEAD") as base:
        assert base.base_job(written).command == (led.format(tree=base.tree) if led else written)


def test_untracked_data_in_a_folder_that_the_base_lacks_is_shared(checkout):
    (checkout / "data").mkdir()
    (checkout / "data/README").touch()
    (checkout / "data/rows").write_text("kept")
    git("add", "../data/README")
    with check_out_base("HEAD") as base:
        assert [path.read_text() for path in (base.tree / "data").iterdir()] == ["kept"]


def test_a_module_that_the_base_lacks_is_not_taken_from_the_candidate(checkout, capsys):
    (checkout / "lib/added.py").touch()
    git("add", "../lib/added.py")
    assert main(["bench", "ab", "--base-ref", "HEAD", "--candidate", f"{PYTHON} -c 'import added'"]) == 2
    assert "No module named 'added' in the base commit" in capsys.readouterr().err
    assert len(git("worktree", "list").splitlines()) == 1


def test_an_unknown_ref_is_named(checkout, capsys):
    assert main(["bench", "ab", "--base-ref", "nowhere", "--candidate", "true"]) == 2
    assert "'nowhere' is not a commit" in capsys.readouterr().err
