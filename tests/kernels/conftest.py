import platform
from pathlib import Path

import pytest

from paddle_trainers.kernels import dispatch, native
from paddle_trainers.kernels.cpu import bf16

EMULATION = [
    "-O1 -march=native -Wno-psabi",
    f"-I'{Path(__file__).parent / 'emulated_avx512'}'",
    "-D__AVX512F__ -D__AVX512BW__ -D__AVX512VL__ -D__AVX512BF16__",
]


def forget_kernels():
    """The next use of the kernels builds and checks them anew."""
    native.functions.cache_clear()
    dispatch._kernels.cache_clear()


@pytest.fixture(scope="module", params=["with bf16 instructions", "without"])
def processor(request):
    """Runs a module's tests on both kinds of processor: this one, and an emulated or a narrower one."""
    wanted = request.param != "without"
    if bf16.has_instructions() == wanted:
        yield
        return
    if platform.machine() != "x86_64":
        pytest.skip("the other kind is an x86 processor")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PADDLE_TRAINERS_CXXFLAGS", " ".join(EMULATION) if wanted else "-mavx2 -mfma")
        forget_kernels()
        assert bf16.has_instructions() == wanted
        yield
    forget_kernels()
