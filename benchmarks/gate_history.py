"""A creep and a larger slowdown, planted in the built-in Llama job, through `ab`, `record`, `history` and `bisect`.

    python benchmarks/gate_history.py [creep] [bisect] [--max-runs 5] [--output DIR]

A scratch repository holds a script that runs the job and wastes a share of each step. Five commits waste 4% more
each. Every one is compared with its parent and recorded: none should fail the gate, and the history must find the
drift. Of four further commits one wastes 50% more, and a bisection must name it. That is 8 comparisons in all.
Exits with 1 if a goal is missed.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paddle_trainers.bench.launch.builtin import write_builtin_job

PARTS = ("creep", "bisect")
# By how much each commit multiplies the step's time.
CREEP = [1.04] * 5
AFTERWARDS = [1, 1, 1.5, 1]

# The waste is a share of the processor time since the last step, which holds whatever the machine's speed and
# does not grow while the gate has the process stopped.
SCRIPT = '''"""The job, with an optimizer that takes longer than it needs to."""

import sys
import time

from paddle_trainers.cli.main import main
from paddle_trainers.optim.adamw import FusedAdamW

SLOWDOWN = {slowdown}
step = FusedAdamW.step
last_step = []


def slow_step(*args, **kwargs):
    now = time.thread_time()
    until = now + (SLOWDOWN - 1) * (now - last_step.pop()) if last_step else now
    while time.thread_time() < until:
        pass
    last_step.append(time.thread_time())
    return step(*args, **kwargs)


FusedAdamW.step = slow_step
sys.exit(main(["finetune", *sys.argv[1:]]))
'''


def git(repository: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=repository, text=True).strip()


def plant_commits(repository: Path) -> list[str]:
    repository.mkdir()
    git(repository, "init", "--quiet")
    commits = []
    slowdown = 1.0
    for number, factor in enumerate([1, *CREEP, *AFTERWARDS]):
        slowdown *= factor
        (repository / "train.py").write_text(SCRIPT.format(slowdown=slowdown))
        git(repository, "add", "train.py")
        git(repository, "commit", "--quiet", "--allow-empty", "-m", f"Commit {number}: {factor - 1:+.0%}")
        commits.append(git(repository, "rev-parse", "HEAD"))
    return commits


def bench(repository: Path, *arguments: object, quiet: bool = False) -> int:
    command = [sys.executable, "-m", "paddle_trainers", "bench", *map(str, arguments)]
    return subprocess.run(command, cwd=repository, stdout=subprocess.DEVNULL if quiet else None).returncode


def creep_is_found(repository: Path, commits: list[str], job_flags: list[str], output: Path) -> bool:
    history = output / "history.jsonl"
    print("| Commit | Planted | Measured | Exit status of ab | Seconds |\n|---|---:|---:|---:|---:|", flush=True)
    statuses = []
    for number, factor in enumerate(CREEP, 1):
        git(repository, "checkout", "--quiet", commits[number])
        results = output / f"ab-{number}"
        started = time.monotonic()
        status = bench(repository, "ab", "--base-ref", "HEAD^", *job_flags, "--output", results, quiet=True)
        seconds = time.monotonic() - started
        if status == 2 or bench(repository, "record", results, "--history", history, quiet=True) != 0:
            return False
        ratio = json.loads((results / "comparison.json").read_text())["findings"][0]["ratio"]
        print(f"| {number} | {factor - 1:+.1%} | {ratio - 1:+.1%} | {status} | {seconds:.0f} |", flush=True)
        statuses.append(status)
    return bench(repository, "history", history, "--output", output) == 1 and 1 not in statuses


def slow_commit_is_found(repository: Path, commits: list[str], job_flags: list[str], output: Path) -> bool:
    good = len(CREEP)
    planted = commits[good + 1 + AFTERWARDS.index(max(AFTERWARDS))]
    # Halfway to the slowdown, where both a good and a bad commit are clear soonest.
    flags = [*job_flags, "--tolerance", "20%", "--output", output / "bisect"]
    started = time.monotonic()
    status = bench(repository, "bisect", commits[good], commits[-1], *flags)
    print(f"The bisection took {time.monotonic() - started:.0f} s.", flush=True)
    return status == 0 and json.loads((output / "bisect/bisect.json").read_text())["suspects"] == [planted]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{' or '.join(PARTS)}; by default both")
    parser.add_argument("--max-runs", type=int, default=5)
    parser.add_argument("--output", type=Path, help="keep the results, the history and its page here")
    args = parser.parse_args()
    unknown = set(args.parts) - set(PARTS)
    if unknown:
        parser.error(f"there is no part {unknown.pop()}")

    checks = {"creep": creep_is_found, "bisect": slow_commit_is_found}
    with tempfile.TemporaryDirectory() as scratch:
        repository = Path(scratch) / "repository"
        commits = plant_commits(repository)
        command = shlex.join([sys.executable, "train.py", str(write_builtin_job(Path(scratch)))])
        job_flags = ["--candidate", command, "--max-runs", str(args.max_runs)]
        output = (args.output or Path(scratch) / "results").absolute()
        missed = [part for part in args.parts or PARTS if not checks[part](repository, commits, job_flags, output)]
    if missed:
        print(f"Goals missed: {', '.join(missed)}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
