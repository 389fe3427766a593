"""The command of stepper.py, and those of its processes that are still there."""

import shlex
import sys
from pathlib import Path

import psutil

STEPPER = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("stepper.py"))])


def survivors():
    processes = [psutil.Process(int(pid)) for pid in Path("pids").read_text().split() if psutil.pid_exists(int(pid))]
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
