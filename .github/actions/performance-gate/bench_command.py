"""Checks the action's inputs, and turns them into a command of `paddle-trainers bench`."""

import shlex
import shutil
from pathlib import Path

from base_commit import find_base, is_new_since
from runner import GateError, annotate, read_input

PROGRAM = "paddle-trainers"
_DEFAULT_MAX_SECONDS = "1500"
_SWITCHES = ("fail-on-noise", "comment", "upload")
_TIMING_INPUTS = ("base-ref", "max-seconds")
# Flags that the action sets, and what to use in the place of each.
_OWN_FLAGS = {
    "--output": "the output results",
    "--candidate": "the input command",
    "--command": "the input command",
    "--base-ref": "the input base-ref",
    "--baseline": "the input baseline",
    "--tolerance": "the input tolerance",
    "--max-seconds": "the input max-seconds",
}


def bench_command(results: Path) -> list[str]:
    _check_inputs()
    command = _count_command() if read_input("baseline") else _ab_command(results.parent)
    if read_input("tolerance"):
        command.append(f"--tolerance={read_input('tolerance')}")
    return [*command, *_words_of("arguments"), f"--output={results}"]


def _check_inputs() -> None:
    for name in _SWITCHES:
        if read_input(name) not in ("true", "false"):
            raise GateError(f"The input {name} is {read_input(name)!r}. Set it to true or false.")

    config = read_input("config")
    if bool(config) == bool(read_input("command")):
        raise GateError("Name your job with one of the inputs command and config, such as `config: job.json`.")
    if config and not Path(config).is_file():
        raise GateError(f"The input config names {config}, which is not a file in {Path.cwd()}. Check the path.")
    if read_input("settings") and not config:
        raise GateError("The input settings changes a config. With command, write the flags into the command.")

    for name in _TIMING_INPUTS:
        if read_input("baseline") and read_input(name):
            raise GateError(f"The input {name} is for timing, and with baseline nothing is timed. Remove one of them.")
    for word in [*_words_of("arguments"), *_words_of("settings")]:
        flag = word.partition("=")[0]
        if flag in _OWN_FLAGS:
            raise GateError(f"The action sets {flag} itself. Remove that flag, and use {_OWN_FLAGS[flag]}.")
    if shutil.which(PROGRAM) is None:
        raise GateError(f"{PROGRAM} is not on PATH. Install it in a step before this action.")


def _count_command() -> list[str]:
    config = read_input("config")
    job = [config, *_words_of("settings")] if config else [f"--command={read_input('command')}"]
    return [PROGRAM, "bench", "count", *job, f"--baseline={read_input('baseline')}"]


def _ab_command(scratch: Path) -> list[str]:
    base = find_base()
    config = read_input("config")
    job = _finetune_command(config) if config else read_input("command")
    max_seconds = read_input("max-seconds") or _DEFAULT_MAX_SECONDS
    command = [PROGRAM, "bench", "ab", f"--base-ref={base}", f"--candidate={job}", f"--max-seconds={max_seconds}"]
    if config and is_new_since(base, config):
        annotate("notice", f"The base has no {config}, so both sides run this commit's.")
        copy = shutil.copy(config, scratch)
        command.append(f"--base={_finetune_command(str(copy))}")
    return command


def _finetune_command(config: str) -> str:
    settings = _words_of("settings")
    if not any(word.partition("=")[0] == "--logging_steps" for word in settings):
        settings += ["--logging_steps", "1"]  # the two sides change turns at each step line
    return shlex.join([PROGRAM, "finetune", config, *settings, "--benchmark", "true"])


def _words_of(name: str) -> list[str]:
    try:
        return shlex.split(read_input(name))
    except ValueError as error:
        raise GateError(f"The input {name} cannot be split into words ({error}). Quote it as for a shell.") from error
