"""What each rank runs in test_ranks.py: `four_ranks_worker.py FLAGS`."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import psutil

from paddle_trainers.cli.main import main
from tests.faults import during_step

GLOO_TIMEOUT = 30


def probed_connections():
    """How many of this rank's connections the system watches for a machine that has vanished."""
    count = 0
    for connection in psutil.Process().net_connections("tcp"):
        with socket.fromfd(connection.fd, connection.family, connection.type) as copy:
            count += bool(copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
    return count


if __name__ == "__main__":
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    # One rank is slow, as with a long generation, save or upload.
    with during_step(2, lambda: time.sleep(GLOO_TIMEOUT + 2 if rank == 3 else 0)):
        status = main(["finetune", *sys.argv[1:]])
    seen = {"https_proxy": os.environ.get("https_proxy", "").rpartition("@")[2], "probed": probed_connections()}
    Path(f"seen-{rank}.json").write_text(json.dumps(seen))
    sys.exit(status)
