"""The process in which chat templates run, which the kernel holds to limits of time and memory.

Templates come with downloaded models. Jinja's own sandbox keeps them to their input, but bounds neither time nor
memory, and one expression such as `9 ** 9 ** 9` cannot be interrupted. A process can.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar, cast

from paddle_trainers.errors import UserError

MAX_SECONDS = 3.0  # of processor time, so a busy machine makes no difference
MAX_MEMORY = 2**30

Item = TypeVar("Item")
Result = TypeVar("Result")


class TemplateLimitError(UserError):
    """It stops the run, where another failure of a template makes a bad row."""


def over_limit(limit: str) -> TemplateLimitError:
    return TemplateLimitError(f"The chat template goes beyond the limit of {limit}. Correct it, or set chat_template.")


def run(function: Callable[[Item], Result], item: Item) -> Result:
    """`function(item)` in the sandbox. Both must pickle."""
    (result,) = run_each(function, [item])
    if isinstance(result, Exception):
        raise result
    return result


def run_each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result | Exception]:
    """What the function returns or raises for each item. A TemplateLimitError is the last."""
    return cast(list[Result | Exception], _sandbox.run_each(function, items))


def restart_clock() -> None:
    """In the sandbox: allows MAX_SECONDS again, which the timer keeps as its interval."""
    _, seconds = signal.getitimer(signal.ITIMER_PROF)
    signal.setitimer(signal.ITIMER_PROF, seconds, seconds)


def serve() -> None:
    """The sandbox's own loop. A template that takes too long ends it, by the default action of SIGPROF."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that it ends in silence if the run was killed
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or inherited > MAX_MEMORY:
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    function: Callable[[object], object]
    with suppress(EOFError):
        while True:
            new_function, items, seconds = pickle.load(sys.stdin.buffer)
            if new_function is not None:
                function = new_function
            signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
            for item in items:
                pickle.dump(_attempt(function, item), sys.stdout.buffer)
                sys.stdout.buffer.flush()
            signal.setitimer(signal.ITIMER_PROF, 0)


def _attempt(function: Callable[[Item], Result], item: Item) -> Result | Exception:
    try:
        return function(item)
    except (MemoryError, OverflowError):
        return over_limit(f"{MAX_MEMORY >> 30} GiB of memory, or of 100,000 items in a range")
    except RecursionError:
        return over_limit(f"{sys.getrecursionlimit():,} nested calls")
    except Exception as error:  # The caller raises it, or counts it against its row.
        return error


class _Sandbox:
    """The process is started when it is first needed, and ends when this one does."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._function: object = None  # the one that the process has

    def run_each(self, function: object, items: Sequence[object]) -> list[object]:
        with self._lock:
            results: list[object] = []
            try:
                self._exchange(function, items, results)
            except TemplateLimitError as error:
                self.stop()
                results.append(error)
            except BaseException:  # Replies that came later would be taken for the next request's.
                self.stop()
                raise
            return results

    def stop(self) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
        self._process = None
        self._function = None

    def _exchange(self, function: object, items: Sequence[object], results: list[object]) -> None:
        process = self._process = self._process or _start()
        assert process.stdin is not None and process.stdout is not None
        new_function = None if function == self._function else function
        self._function = function
        try:
            process.stdin.write(pickle.dumps((new_function, items, MAX_SECONDS)))
            process.stdin.flush()
            for _ in items:
                result = pickle.load(process.stdout)
                if isinstance(result, TemplateLimitError):
                    raise result
                results.append(result)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            process.communicate()  # which closes its input, so it ends if it has not
            status = process.returncode
            if status == -signal.SIGPROF:
                raise over_limit(f"{MAX_SECONDS:g} seconds to write one conversation") from None
            raise UserError(f"The chat template's process ended with status {status}. Check the template.") from None


def _start() -> subprocess.Popen[bytes]:
    """With this process's modules, and in a session of its own, since Ctrl-C is for the run to handle."""
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
    command = [sys.executable, "-c", program, *sys.path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


_sandbox = _Sandbox()
atexit.register(_sandbox.stop)
os.register_at_fork(after_in_child=_sandbox.forget)  # A loader worker must not share its parent's pipes.
