"""Compiles the plug-in against the installed Paddle, once for each version of its source. Imports no Paddle."""

import hashlib
import platform
import subprocess
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from paddle_trainers.kernels.build import BuildError, find_compiler
from paddle_trainers.storage import cache_folder

PADDLE_SERIES = "3.3."  # the plug-in uses Paddle's private C++ members
LIBRARY_NAME = "libsimulated.so"
_SOURCES = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O1", "-w", "-fno-access-control", "-fPIC", "-shared", "-DPADDLE_WITH_CUSTOM_DEVICE"]


def build_plugin() -> Path:
    """The folder to name in CUSTOM_DEVICE_ROOT. Raises BuildError where the plug-in cannot be built."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise BuildError("it needs Linux on x86-64")
    version = _cpu_paddle_version()
    if not version.startswith(PADDLE_SERIES):
        raise BuildError(f"it needs the CPU wheel of Paddle {PADDLE_SERIES}x, and that is {version}")
    paddle = Path(find_spec("paddle").origin).parent
    sources = [path.read_bytes() for path in sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")])]
    key = hashlib.sha256(repr((str(paddle), version, _FLAGS, sources)).encode()).hexdigest()[:20]
    folder = cache_folder("simulated-device") / key
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / LIBRARY_NAME).exists():
            _compile(paddle, folder / LIBRARY_NAME)
    return folder


def _cpu_paddle_version() -> str:
    try:
        return metadata.version("paddlepaddle")
    except metadata.PackageNotFoundError:
        return "not installed"


def _compile(paddle: Path, target: Path) -> None:
    partial = target.with_suffix(".partial")
    headers = [f"-I{paddle}/include", f"-I{paddle}/include/third_party"]
    libraries = [f"-L{paddle}/libs", "-l:libphi_core.so", "-l:libcommon.so", f"-Wl,-rpath,{paddle}/libs"]
    command = [*find_compiler(), *_FLAGS, *headers, *sorted(_SOURCES.glob("*.cc")), "-o", partial, *libraries]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"it does not compile: {done.stderr[:2000]}")
    partial.rename(target)
