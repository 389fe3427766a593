"""Runs llama.cpp's programs, from PATH, on a local GGUF file."""

import json
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from gguf import GGUFReader

from tests.runs import free_port

needed = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's programs on PATH")
# On one thread, and with the keys and values in float32, so that a float32 file gives float32 results.
EXACT = ("--offline", "--threads", "1", "--device", "none", "-ctk", "f32", "-ctv", "f32", "--flash-attn", "off")


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")
    return done.stdout.decode(errors="replace")


def token_ids(model, text):
    return json.loads(_run("llama-tokenize", "--model", model, "--prompt", text, "--no-escape", "--ids"))


def logits(model, text):
    """After each of the text's tokens."""
    results = model.with_name("results.gguf")
    _run("llama-results", "--model", model, "--prompt", text, "--output", results, *EXACT)
    ids, values = (np.array(tensor.data) for tensor in GGUFReader(results).tensors)
    return values.reshape(len(ids), -1)


@contextmanager
def server(model):
    """Yields a function that posts JSON to a path of llama-server, and returns the answer."""
    port = free_port()
    address = ("--host", "127.0.0.1", "--port", str(port))
    options = ("--parallel", "1", "--no-warmup", "--no-webui")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        with opener.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), timeout=120) as answer:
            return json.load(answer)

    log = model.with_name("server.log")
    command = ["llama-server", "--model", str(model), *address, *options, *EXACT]
    with log.open("wb") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as process:
        try:
            _wait_until_ready(post, process, log)
            yield post
        finally:
            process.kill()


def _wait_until_ready(post, process, log):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            post("tokenize", content="")
            return
        time.sleep(0.02)
    pytest.fail(log.read_text(errors="replace")[-2000:])
