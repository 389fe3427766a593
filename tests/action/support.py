"""Runs the steps of the composite action as GitHub's runner would, against a mock of its API on this machine."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlparse

from ruamel.yaml import YAML

from tests.runs import ROOT

ACTION_FOLDER = ROOT / ".github/actions/performance-gate"
ACTION = YAML(typ="safe").load(ACTION_FOLDER / "action.yml")
REPOSITORY = "owner/project"
TOKEN = "the-workflows-token"
BOT = {"login": "github-actions[bot]", "type": "Bot"}


class MockGitHub(HTTPServer):
    """The comments of pull request 7."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.comments = []
        self.status_of_writes = None  # such as 403, to refuse them

    def add(self, body, user=BOT):
        number = len(self.comments) + 1
        self.comments.append({"id": number, "body": body, "user": user, "html_url": f"comment-{number}"})
        return self.comments[-1]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlparse(self.path)
        if url.path != f"/repos/{REPOSITORY}/issues/7/comments":
            return self.answer(403, {})
        query = {name: int(values[0]) for name, values in parse_qs(url.query).items()}
        start = (query["page"] - 1) * query["per_page"]
        self.answer(200, self.server.comments[start : start + query["per_page"]])

    def do_POST(self):
        body = self.body()
        if self.server.status_of_writes or self.path != f"/repos/{REPOSITORY}/issues/7/comments":
            return self.answer(self.server.status_of_writes or 404, {})
        self.answer(201, self.server.add(body))

    def do_PATCH(self):
        comment = self.server.comments[int(self.path.removeprefix(f"/repos/{REPOSITORY}/issues/comments/")) - 1]
        comment["body"] = self.body()
        self.answer(200, comment)

    def body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))["body"]

    def answer(self, status, content):
        self.send_response(status if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@dataclass
class Outcome:
    failed: bool
    outputs: dict
    summary: str
    log: str
    artifacts: dict  # the names of each one's files


def run_action(workspace, programs, github, event, inputs, matrix=None):
    """`programs` is a folder that goes first on PATH."""
    assert inputs.keys() <= ACTION["inputs"].keys()
    temp = Path(tempfile.mkdtemp(dir=workspace.parent))
    (temp / "event.json").write_text(json.dumps(event))
    (temp / "summary").touch()
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "no_proxy": "127.0.0.1",
        "RUNNER_TEMP": str(temp),
        "GITHUB_ACTION_PATH": str(ACTION_FOLDER),
        "GITHUB_API_URL": f"http://127.0.0.1:{github.server_port}",
        "GITHUB_SERVER_URL": "https://github.example",
        "GITHUB_EVENT_PATH": str(temp / "event.json"),
        "GITHUB_STEP_SUMMARY": str(temp / "summary"),
        "GITHUB_REPOSITORY": REPOSITORY,
        "GITHUB_WORKFLOW": "performance",
        "GITHUB_JOB": "gate",
        "GITHUB_RUN_ID": "1",
    }
    context = {"github.token": TOKEN, "toJSON(matrix)": json.dumps(matrix)}
    for name, declared in ACTION["inputs"].items():
        context[f"inputs.{name}"] = inputs.get(name, _fill(declared.get("default", ""), context))

    outcome = Outcome(False, {}, "", "", {})
    for step in ACTION["runs"]["steps"]:
        if not _is_due(step, context, outcome.failed):
            continue
        if "uses" in step:
            outputs = _upload(step, context, outcome)
        else:
            outputs = _run_script(
                step, context, outcome, workspace, {**environment, "GITHUB_OUTPUT": str(temp / "out")}
            )
        context |= {f"steps.{step['id']}.outputs.{name}": value for name, value in outputs.items()}
    outcome.outputs = {name: _fill(output["value"], context) for name, output in ACTION["outputs"].items()}
    outcome.summary = (temp / "summary").read_text()
    return outcome


def _run_script(step, context, outcome, workspace, environment):
    assert "${{" not in step["run"]
    output_file = Path(environment["GITHUB_OUTPUT"])
    output_file.write_text("")
    own = {name: _fill(value, context) for name, value in step["env"].items()}
    command = [shutil.which(step["shell"]), "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    done = subprocess.run(command, cwd=workspace, env=environment | own, capture_output=True, text=True, timeout=120)
    assert done.stderr == ""
    outcome.failed |= done.returncode != 0
    outcome.log += done.stdout
    return {name: value for name, _, value in re.findall(r"(\S+)<<(\w+)\n(.*?)\n\2\n", output_file.read_text(), re.S)}


def _upload(step, context, outcome):
    assert step["uses"].startswith("actions/upload-artifact@")
    name = _fill(step["with"]["name"], context)
    folder = Path(_fill(step["with"]["path"], context))
    assert not re.search(r'["\\/:<>|*?\r\n]', name)
    files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    if not files:
        return {}
    outcome.artifacts[name] = files
    return {"artifact-url": f"https://github.example/{name}"}


def _is_due(step, context, has_failed):
    terms = step["if"].strip("${} ").split(" && ") if "if" in step else []
    if has_failed and "always()" not in terms:
        return False
    comparisons = [re.fullmatch(r"(\S+) ([=!])= '(.*)'", term).groups() for term in terms if term != "always()"]
    return all((context.get(name, "") == value) == (sign == "=") for name, sign, value in comparisons)


def _fill(text, context):
    return re.sub(r"\$\{\{ (\S+) \}\}", lambda match: context.get(match[1], ""), text)
