"""`late_exit_worker.py FLAGS` fine-tunes. The second rank then exits once the first has destroyed Paddle's statics."""

import ctypes
import os
import sys
import time
from pathlib import Path

FIRST = os.environ["PADDLE_TRAINER_ID"] == "0"
MARKER = Path(os.environ["PADDLE_LOG_DIR"], "first-rank-is-whole")


def linger_at_exit():
    """C's exit handlers run in reverse order, so these two run after the destructors of all later imports."""
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    MARKER.touch()
    libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(6), None)
    libc.__cxa_atexit(libc.unlink, ctypes.c_void_p(libc.strdup(bytes(MARKER))), None)


if __name__ == "__main__":
    if FIRST:
        linger_at_exit()
    from paddle_trainers.cli.main import main

    code = main(["finetune", *sys.argv[1:]])
    while not FIRST and MARKER.exists():
        time.sleep(0.05)
    sys.exit(code)
