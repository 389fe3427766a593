"""Every command is a function of the package."""

import dataclasses
import inspect
import re
import subprocess
import sys
import typing

import pytest

import paddle_trainers as pt
from paddle_trainers.cli.main import COMMANDS, main
from tests.released.support import flags_of

BENCH = [f"bench {name}" for name in ("run", "ab", "compare", "count", "report", "record", "history", "bisect")]
WITHOUT_PADDLE = ["score", "inspect", "doctor", *BENCH]


def name_of(command):
    return command.replace(" ", "_")


def test_no_subcommand_of_bench_is_left_out_here(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--help"])
    assert [f"bench {name}" for name in re.findall(r"^ {4}(\w+)", capsys.readouterr().out, re.MULTILINE)] == BENCH


@pytest.mark.parametrize("command", [*(name for name in COMMANDS if name != "bench"), *BENCH])
def test_a_command_has_an_exported_documented_and_annotated_function(command):
    assert name_of(command) in pt.__all__
    function = getattr(pt, name_of(command))
    assert inspect.isfunction(function)
    assert inspect.getdoc(function)
    assert function.__annotations__.keys() == {*inspect.signature(function).parameters, "return"}
    assert function.__annotations__["return"] not in (int, typing.Any)  # a result, and no exit status


@pytest.mark.parametrize("command", WITHOUT_PADDLE)
def test_each_parameter_is_documented_and_the_result_is_exported(command):
    function = getattr(pt, name_of(command))
    assert re.findall(r"^    \**(\w+): ", inspect.getdoc(function), re.MULTILINE) == [
        *inspect.signature(function).parameters
    ]
    returned = typing.get_type_hints(function)["return"]
    (result,) = typing.get_args(returned) or [returned]
    assert dataclasses.is_dataclass(result)
    assert getattr(pt, result.__name__) is result


@pytest.mark.parametrize("command", ["score", "doctor", *BENCH])
def test_each_flag_is_a_parameter(command):
    parameters = inspect.signature(getattr(pt, name_of(command))).parameters
    assert {flag.removeprefix("--").replace("-", "_") for flag in flags_of(command)} - {"help"} <= parameters.keys()


def test_those_that_need_no_paddle_import_none():
    names = ", ".join(map(name_of, WITHOUT_PADDLE))
    program = f"import sys; from paddle_trainers import {names}; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
