"""Runs the real command, in this process or under Paddle's launcher, and reads what it wrote."""

import json
import socket
import subprocess
import sys
from pathlib import Path

from safetensors.numpy import load_file

from paddle_trainers.cli.main import main

ROOT = Path(__file__).parent.parent
SCRIPT = ROOT / "llm" / "run_finetune.py"


def flags(settings):
    words = []
    for key, value in settings.items():
        words += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    return words


def finetune(settings, status=0, **changes):
    """Returns the output folder."""
    settings = {**settings, **changes}
    assert main(["finetune", *flags(settings)]) == status
    return Path(settings["output_dir"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(ranks, log_dir, *options, port=None):
    master = ["--host", "127.0.0.1", "--master", f"127.0.0.1:{port or free_port()}"]
    own = ["--nproc_per_node", str(ranks), "--log_dir", str(log_dir), *options]
    return [sys.executable, "-m", "paddle.distributed.launch", *master, *own]


def launch(ranks, settings, script=SCRIPT, ok=True, **changes):
    """Returns the finished process, whose stdout has the first rank's lines."""
    settings = {**settings, **changes}
    command = [*launcher(ranks, f"{settings['output_dir']}-log"), str(script), *flags(settings)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT)
    assert (done.returncode == 0) == ok, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").split("\n")[:-1]]


def curve(run, *keys):
    """The logged steps' values of these keys, in one flat list."""
    return [event[key] for event in json_lines(run / "metrics.jsonl") if keys[0] in event for key in keys]


def results(run):
    return json.loads((run / "all_results.json").read_text())


def scores(run):
    timings = ("runtime", "per_second")
    return {k: v for k, v in results(run).items() if k.startswith(("eval_", "test_")) and not k.endswith(timings)}


def contents(folder):
    """Every visible file's bytes, by its path in the folder."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def weights(folder):
    (path,) = folder.glob("*model.safetensors")
    return load_file(str(path))


def weight_gap(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    return max(abs(first[name] - second[name]).max() for name in first)
