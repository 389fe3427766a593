"""The built wheel, outside the checkout. benchmarks/fresh_install.sh does the same in empty environments."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement

from tests.runs import ROOT, curve, flags


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder that the wheel unpacks to."""
    work = tmp_path_factory.mktemp("wheel")
    skipped = shutil.ignore_patterns(".*", "output", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, work / "source", symlinks=True, ignore=skipped)
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", work, work / "source"]
    done = subprocess.run(build, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    zipfile.ZipFile(next(work.glob("*.whl"))).extractall(work / "site")
    return work / "site"


def python(site, code, *words, cwd):
    env = {**os.environ, "PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    code = f"import sys, paddle_trainers; assert paddle_trainers.__file__.startswith({str(site)!r})\n{code}"
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, env=env, cwd=cwd)


MAIN = "from paddle_trainers.cli.main import main; sys.exit(main())"


def test_the_wheel_holds_one_package_with_every_source_file(installed):
    assert [path.name for path in installed.iterdir() if not path.name.endswith("dist-info")] == ["paddle_trainers"]
    for folder, _, files in os.walk(ROOT / "paddle_trainers", followlinks=True):
        for name in files if "__pycache__" not in folder else ():
            assert (installed / os.path.relpath(folder, ROOT) / name).exists(), name


def test_a_safetensors_that_cannot_read_bfloat16_is_ruled_out(installed):
    (wheel,) = distributions(path=[str(installed)])
    (needed,) = [need for need in map(Requirement, wheel.requires) if need.name == "safetensors"]
    assert list(needed.specifier.filter(["0.4.0", "0.4.1"])) == ["0.4.1"]


def test_it_trains_offline_beside_a_users_own_metrics_module(installed, job, tmp_path):
    for name in ("metrics.py", "callbacks.py"):
        (tmp_path / name).write_text("raise SystemExit('the user\\'s own module was imported')")
    done = python(installed, MAIN, "finetune", *flags({**job, "do_eval": True}), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "") and len(curve(job["output_dir"], "loss")) == 6


def test_without_paddle_it_says_what_to_install_and_the_light_commands_work(installed, job, tmp_path):
    hidden = f"sys.modules['paddle'] = None; {MAIN}"
    done = python(installed, hidden, "finetune", *flags(job), cwd=tmp_path)
    assert (
        done.returncode == 2
        and done.stderr.startswith("error: PaddlePaddle is not installed")
        and "pip install" in done.stderr
    )
    for name in ("finetune", "generate", "chat", "score", "inspect", "export", "bench", "doctor"):
        assert python(installed, hidden, name, "--help", cwd=tmp_path).returncode == 0, name
