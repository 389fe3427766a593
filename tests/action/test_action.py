"""The GitHub Action: its own steps, in a shallow checkout of a pull request."""

import json
import shutil
import subprocess
import sys
import threading

import pytest
from ruamel.yaml import YAML

from tests.action.support import ACTION, ACTION_FOLDER, REPOSITORY, TOKEN, MockGitHub, run_action
from tests.bench.fakes import log_text
from tests.runs import ROOT

# Stands in for the gate where only the action is under test. It leaves its arguments in the workspace.
STAND_IN = """
import json, pathlib, sys
pathlib.Path("arguments.json").write_text(json.dumps(sys.argv[1:]))
results = pathlib.Path(sys.argv[-1].removeprefix("--output="))
results.mkdir()
(results / "comparison.json").write_text('{"findings": []}')
(results / "summary.md").write_text("### Headline STATUS")
sys.exit(STATUS)
"""


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, name, text):
    (folder / name).write_text(text)
    git(folder, "add", name)
    git(folder, "commit", "-m", name)
    return git(folder, "rev-parse", "HEAD")


class PullRequest:
    """It makes slow.log slower and adds job.json. Its branch has moved on since, and it is checked out merged."""

    def __init__(self, folder, github):
        origin = folder / "origin"
        git(folder, "init", "-b", "main", origin)
        commit(origin, "same.log", log_text(0.1))
        self.first_base = commit(origin, "slow.log", log_text(0.1))
        git(origin, "switch", "-c", "change")
        commit(origin, "job.json", "{}")
        head = commit(origin, "slow.log", log_text(0.15))
        git(origin, "switch", "main")
        self.base = commit(origin, "later", "")
        git(origin, "switch", "-c", "merged")
        git(origin, "merge", "change", "-m", "merge")
        self.workspace = folder / "workspace"
        git(folder, "clone", "--depth=1", origin.as_uri(), self.workspace)

        self.programs = folder / "programs"
        self.programs.mkdir()
        self.github = github
        head_side = {"sha": head, "repo": {"full_name": REPOSITORY}}
        self.event = {"pull_request": {"number": 7, "base": {"sha": self.first_base}, "head": head_side}}
        self.use_gate(STAND_IN.replace("STATUS", "0"))

    def use_gate(self, source):
        program = self.programs / "paddle-trainers"
        program.write_text(f"#!{sys.executable}\n{source}")
        program.chmod(0o755)

    def use_real_gate(self):
        lines = ["import sys", f"sys.path.insert(0, {str(ROOT)!r})", "from paddle_trainers.cli.main import main"]
        self.use_gate("\n".join([*lines, "sys.exit(main())"]))

    def run(self, matrix=None, **inputs):
        inputs = {name.replace("_", "-"): value for name, value in inputs.items()}
        return run_action(self.workspace, self.programs, self.github, self.event, inputs, matrix)

    def arguments(self):
        return json.loads((self.workspace / "arguments.json").read_text())[:-1]


@pytest.fixture
def github():
    with MockGitHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def pull(tmp_path, github):
    return PullRequest(tmp_path, github)


def test_a_regression_and_then_its_fix_share_one_comment(pull, github):
    pull.use_real_gate()
    slow = pull.run(name="tiny", command="cat slow.log")
    assert (slow.failed, slow.outputs["verdict"], slow.outputs["ratio"]) == (True, "regression", "1.5000")
    for text in (slow.summary, github.comments[0]["body"]):
        assert "takes 50% longer per step" in text
        assert "cat slow.log" in text
        assert f"base {pull.base[:9]}" in text
        assert slow.outputs["artifact-url"] in text
    assert "::error title=Performance gate::tiny: Regression: step time" in slow.log
    [files] = slow.artifacts.values()
    assert {"report.html", "junit.xml", "base/run-01/job.log"} <= set(files)

    fixed = pull.run(name="tiny", command=f"cat same.log; ! env | grep {TOKEN[:-1]}[n]")
    assert (fixed.failed, fixed.outputs["verdict"], fixed.outputs["comment-url"]) == (False, "pass", "comment-1")
    [comment] = github.comments
    assert "No regression" in comment["body"]


def test_a_failed_job_is_in_the_summary_as_text_and_its_output_stays_out_of_the_comment(pull, github):
    pull.use_real_gate()
    outcome = pull.run(command="echo '``` @team private'; echo '::warning::planted'; exit 4")
    assert (outcome.failed, outcome.outputs["verdict"]) == (True, "error")
    assert "````text\n" in outcome.summary
    assert "exit status 4" in outcome.summary
    assert outcome.log.index("::stop-commands::") < outcome.log.index("::warning::planted")
    assert "the job failed" in github.comments[0]["body"]
    assert "private" not in github.comments[0]["body"]
    assert any(name.endswith("job.log") for files in outcome.artifacts.values() for name in files)


@pytest.mark.parametrize(("inputs", "level"), [({}, "error"), ({"fail_on_noise": "false"}, "warning")])
def test_too_noisy_is_shown_whether_or_not_it_fails(pull, github, inputs, level):
    pull.use_gate(STAND_IN.replace("STATUS", "3"))
    outcome = pull.run(command="true", **inputs)
    assert (outcome.failed, outcome.outputs["verdict"]) == (level == "error", "unclear")
    assert f"::{level} " in outcome.log
    assert "> Too noisy to tell" in outcome.summary
    assert "> Too noisy to tell" in github.comments[0]["body"]


def test_a_gate_that_cannot_start_is_no_regression(pull):
    pull.use_gate("import no_such_module")
    outcome = pull.run(command="true")
    assert (outcome.failed, outcome.outputs["verdict"]) == (True, "error")
    assert "no_such_module" in outcome.summary


def test_a_cancelled_run_stops_the_gate_and_leaves_the_comment_alone(pull, github):
    pull.use_gate("import os, signal, time\ntime.sleep(0.2)\nos.kill(os.getppid(), signal.SIGINT)\ntime.sleep(200)")
    outcome = pull.run(command="true")
    assert outcome.failed
    assert "stopped before its verdict" in outcome.summary
    assert github.comments == []


@pytest.mark.parametrize(
    ("repository", "status", "says"),
    [("fork/project", 403, "a fork's token"), (REPOSITORY, 403, "pull-requests: write"), (REPOSITORY, 502, "502")],
)
def test_a_comment_that_is_refused_does_not_fail_the_check(pull, github, repository, status, says):
    github.status_of_writes = status
    pull.event["pull_request"]["head"]["repo"]["full_name"] = repository
    outcome = pull.run(command="true")
    assert (outcome.failed, outcome.outputs["comment-url"]) == (False, "")
    assert says in outcome.log
    assert "Headline 0" in outcome.summary


def test_each_job_has_its_own_comment_on_any_page_and_a_persons_copy_is_left_alone(pull, github):
    jobs = [{"command": "a"}, {"command": "b"}, {"command": "a", "matrix": {"python": "3.12"}}]
    assert len({name for job in jobs for name in pull.run(**job).artifacts}) == 3
    ours = [comment["body"] for comment in github.comments]
    github.comments.clear()
    for _ in range(100):
        github.add(ours[0], {"login": "someone", "type": "User"})
    for body in ours:
        github.add(body)
    pull.use_gate(STAND_IN.replace("STATUS", "1"))
    pull.run(command="a")
    assert [comment["id"] for comment in github.comments if "Headline 1" in comment["body"]] == [101]


def test_inputs_reach_the_gate_as_typed(pull, github):
    command = """python "my script.py" --text '$(touch ran)' `touch ran`"""
    flags = {"arguments": "--allow 'a b'", "tolerance": "8%", "max_seconds": "60", "base_ref": "main"}
    outcome = pull.run(command=command, name="`@team\n<b>", comment="false", upload="false", **flags)
    expected = [f"--base-ref={pull.base}", f"--candidate={command}", "--max-seconds=60", "--tolerance=8%"]
    assert pull.arguments() == ["bench", "ab", *expected, "--allow", "a b"]
    assert "`` `@team <b> ``" in outcome.summary
    assert (github.comments, outcome.artifacts, (pull.workspace / "ran").exists()) == ([], {}, False)


def test_a_config_that_the_base_lacks_serves_both_sides(pull):
    pull.run(config="job.json", settings="--max_steps 20")
    *_, candidate, _, base = pull.arguments()
    flags = "--max_steps 20 --logging_steps 1 --benchmark true"
    assert candidate == f"--candidate=paddle-trainers finetune job.json {flags}"
    assert base.startswith("--base=paddle-trainers finetune /")


def test_a_baseline_counts_work_and_a_push_is_compared_with_what_came_before(pull, github):
    pull.event = {"before": pull.first_base}
    pull.run(config="job.json", settings="--max_steps 3", baseline="work.json")
    assert pull.arguments() == ["bench", "count", "job.json", "--max_steps", "3", "--baseline=work.json"]
    assert not pull.run(command="true").failed
    assert f"--base-ref={pull.first_base}" in pull.arguments()
    assert github.comments == []
    pull.event = {"before": "0" * 40}
    assert "Set the input base-ref" in pull.run(command="true").summary


def test_bad_inputs_are_refused_before_anything_runs(pull):
    cases = {
        "one of the inputs command and config": {},
        "not a file": {"config": "missing.json"},
        "write the flags into the command": {"command": "a", "settings": "--seed 1"},
        "true or false": {"command": "a", "fail_on_noise": "no"},
        "nothing is timed": {"command": "a", "baseline": "b", "max_seconds": "5"},
        "sets --output itself": {"command": "a", "arguments": "--output=x"},
        "Quote it": {"command": "a", "arguments": "'"},
        "cannot be fetched": {"command": "a", "base_ref": "missing"},
        "not a folder": {"command": "a", "working_directory": "missing"},
    }
    for says, inputs in cases.items():
        outcome = pull.run(**inputs)
        assert (outcome.failed, outcome.outputs["verdict"]) == (True, "error")
        assert says in outcome.summary
    assert not (pull.workspace / "arguments.json").exists()


def test_the_docs_name_every_input_and_output():
    page = (ROOT / "docs/reference/gate.md").read_text()
    assert [name for name in [*ACTION["inputs"], *ACTION["outputs"]] if f"`{name}`" not in page] == []


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint_accepts_the_example_and_the_actions_steps(tmp_path):
    """It does not look into a composite action's steps, so they are also given to it as a workflow."""
    git(tmp_path, "init")
    shutil.copytree(ACTION_FOLDER, tmp_path / ACTION_FOLDER.relative_to(ROOT))
    workflows = tmp_path / ".github/workflows"
    workflows.mkdir()
    shutil.copy(ROOT / "docs/examples/performance.yml", workflows)
    job = {
        "runs-on": "ubuntu-latest",
        "strategy": {"matrix": {"python": ["3.11"]}},
        "steps": ACTION["runs"]["steps"],
        "outputs": {name: output["value"] for name, output in ACTION["outputs"].items()},
    }
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    YAML().dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"steps": job}}, workflows / "steps.yml")
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
