"""Compiles the C++ kernels once for each source version, compiler and processor, and caches the library."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from paddle_trainers.errors import UserError
from paddle_trainers.storage import cache_folder, staged, write_text

_SOURCES = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O3", "-fno-math-errno", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-shared"]


class BuildError(Exception):
    """The kernels cannot be built here; the message says why."""


def find_compiler() -> list[str]:
    """The command in $CXX, or the first C++ compiler on the PATH."""
    chosen = os.environ.get("CXX")
    candidates = [chosen] if chosen else ["g++", "clang++", "c++"]
    for candidate in candidates:
        command = shlex.split(candidate)
        if shutil.which(command[0]):
            return command
    raise BuildError("no C++ compiler was found; install g++, or name one in $CXX")


def _thread_flags() -> list[list[str]]:
    """Ways to get threads, best first. Paddle's own OpenMP library comes first: a second pool would fight its pool."""
    spec = find_spec("paddle")
    openmp = Path(spec.origin if spec and spec.origin else "").parent / "libs" / "libiomp5.so"
    if openmp.exists():
        return [["-fopenmp", "-Wl,--as-needed", str(openmp), f"-Wl,-rpath,{openmp.parent}"], []]
    return [["-fopenmp"], []]


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise BuildError(f"{command[0]} does not start: {error}") from error
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        reason = errors[0] if errors else f"status {done.returncode}"
        raise BuildError(f"{command[0]} failed: {reason}")
    return done.stdout


def _compile(command: list[str], target: Path) -> None:
    sources = sorted(str(path) for path in _SOURCES.glob("*.cc"))
    *preferred, last = _thread_flags()
    with staged(target) as partial:
        for threads in preferred:
            try:
                _run([*command, *sources, *threads, "-o", str(partial)])
                return
            except BuildError:
                continue
        _run([*command, *sources, *last, "-o", str(partial)])


def _writable_folder() -> Path:
    folder = cache_folder("kernels")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    return Path(tempfile.mkdtemp(prefix="paddle-trainers-"))


def _checksum(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()


def _is_intact(library: Path) -> bool:
    """Loading a cut library ends in a bus error, and running a damaged one in anything."""
    try:
        return library.with_suffix(".sha256").read_text(errors="replace") == _checksum(library)
    except OSError:
        return False


def build_library() -> Path:
    """The compiled kernels. Of several processes that start together, one compiles and the others wait for it."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    processor_flags = shlex.split(os.environ.get("PADDLE_TRAINERS_CXXFLAGS") or native)
    command = [*find_compiler(), *_FLAGS, *processor_flags]
    # The predefined macros name the compiler's version and each instruction set that it would use.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    sources = [path.read_bytes() for path in sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")])]
    key = hashlib.sha256(repr((command, macros, sources, platform.libc_ver())).encode()).hexdigest()[:20]
    target = cache_folder("kernels") / f"{key}.so"
    if _is_intact(target):
        return target
    target = _writable_folder() / target.name
    try:
        with FileLock(target.with_suffix(".lock")):
            if not _is_intact(target):
                _compile(command, target)
                write_text(target.with_suffix(".sha256"), _checksum(target))
    except (OSError, UserError) as error:
        raise BuildError(str(error)) from error
    return target
