"""Where a benchmark ran: machine, library versions and commit. Asks Paddle only if it is already imported."""

import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import psutil

import paddle_trainers
from paddle_trainers.bench.git import has_edits, run_git
from paddle_trainers.bench.records.schema import GitState, LibraryVersions, MachineInfo


def describe_git_state() -> GitState:
    """The commit of the working folder or, outside a repository, of the checkout that this package runs from."""
    folders = [Path()]
    checkout = Path(paddle_trainers.__file__).parent.parent
    if (checkout / ".git").exists():
        folders.append(checkout)

    for folder in folders:
        commit = run_git(folder, "rev-parse", "HEAD")
        if commit:
            branch = run_git(folder, "branch", "--show-current")
            return GitState(commit=commit, branch=branch or None, dirty=has_edits(folder))
    return GitState(commit=None, branch=None, dirty=None)


def describe_versions() -> LibraryVersions:
    paddle = sys.modules.get("paddle")
    return LibraryVersions(
        paddle_trainers=paddle_trainers.__version__,
        paddle=_installed_version("paddlepaddle-gpu") or _installed_version("paddlepaddle"),
        paddle_commit=paddle.version.commit if paddle else None,
        paddlenlp=_installed_version("paddlenlp"),
        python=platform.python_version(),
    )


def describe_machine() -> MachineInfo:
    """The kind of machine. Its name is left out: CI runners of one kind are interchangeable."""
    return MachineInfo(
        cpu=_cpu_model(),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        gpu=_gpu_model(),
        memory_gb=round(psutil.virtual_memory().total / 2**30),
        system=f"{platform.system()} {platform.machine()}",
    )


def _installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _gpu_model() -> str | None:
    paddle = sys.modules.get("paddle")
    if paddle and paddle.get_device().startswith("gpu"):
        return paddle.device.cuda.get_device_name()
    return None


def _cpu_model() -> str:
    try:
        cpuinfo = Path("/proc/cpuinfo").read_text(errors="replace")
    except OSError:
        cpuinfo = ""
    first_core = cpuinfo.partition("\n\n")[0]
    fields = {}
    for line in first_core.splitlines():
        name, _, value = line.partition(":")
        fields[name.strip()] = value.strip()

    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines give several generations of processor one name.
    return f"{fields['model name']} (family {fields.get('cpu family', '?')}, model {fields.get('model', '?')})"
