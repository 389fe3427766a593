import os
import platform
import subprocess
import sys

import pytest

from paddle_trainers.kernels import build, dispatch
from tests.kernels.conftest import forget_kernels
from tests.runs import curve, finetune


@pytest.fixture
def rebuilt(monkeypatch, tmp_path):
    """The next use of the kernels builds and checks them anew."""
    monkeypatch.setenv("PADDLE_TRAINERS_CACHE", str(tmp_path / "cache"))
    yield forget_kernels
    forget_kernels()


def test_ranks_that_start_together_compile_once(tmp_path):
    compiler, calls = tmp_path / "compiler", tmp_path / "calls"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *-dM*) exit 0;; esac\necho >> "{calls}"\n'
        'for last; do :; done\nsleep 1; echo built > "$last"\n'
    )
    compiler.chmod(0o755)
    code = "from paddle_trainers.kernels.build import build_library; print(build_library().read_text())"
    env = {**os.environ, "CXX": str(compiler), "PADDLE_TRAINERS_CACHE": str(tmp_path)}
    ranks = [
        subprocess.Popen([sys.executable, "-c", code], env=env, stdout=subprocess.PIPE, text=True) for _ in range(3)
    ]
    assert [rank.communicate()[0].strip() for rank in ranks] == ["built"] * 3 and calls.read_text() == "\n"


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:8192] + bytes(4096) + data[12288:]],
    ids=["cut", "zeroed"],
)
def test_a_damaged_library_is_built_again(tmp_path, monkeypatch, damage):
    whole = build.build_library()
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-dM*) exit 0;; esac\nfor last; do :; done\ncp "{whole}" "$last"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("PADDLE_TRAINERS_CACHE", str(tmp_path))
    library = build.build_library()
    library.write_bytes(damage(library.read_bytes()))
    assert library.read_bytes() != whole.read_bytes()
    assert build.build_library().read_bytes() == whole.read_bytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instruction sets")
@pytest.mark.parametrize("flags", ["-march=x86-64", "-mavx2 -mfma"])
def test_narrower_vectors_get_their_own_build_and_are_right(rebuilt, monkeypatch, flags):
    monkeypatch.delenv("PADDLE_TRAINERS_CACHE")
    widest = build.build_library()
    monkeypatch.setenv("PADDLE_TRAINERS_CXXFLAGS", flags)
    rebuilt()
    assert build.build_library() != widest and dispatch.kernels_for().fused == list(dispatch.OPS)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_references_give_the_same_run_after_one_notice(
    job, tmp_path, rebuilt, monkeypatch, capsys, compiler
):
    settings = {**job, "do_eval": True, "eval_with_do_generation": True}
    monkeypatch.delenv("PADDLE_TRAINERS_CACHE")
    fused = finetune(settings)
    monkeypatch.setenv("CXX", compiler)
    rebuilt()
    plain = finetune(settings, output_dir=tmp_path / "plain")
    output = capsys.readouterr()
    assert output.err.count("notice") == 1 and "kernels are not built" in output.err and "with 0 fused" in output.out
    assert curve(plain, "loss", "grad_norm") == pytest.approx(curve(fused, "loss", "grad_norm"), abs=1e-4)
    assert (plain / "generated_output.json").read_text() == (fused / "generated_output.json").read_text()
