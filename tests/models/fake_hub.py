"""The two calls of the Hugging Face Hub that a download needs, served on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)/revision/(?P<revision>.+)")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


class FakeHub(ThreadingHTTPServer):
    """`faults` are answered first, one a request: a status with its headers, or "stall"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # by (name, revision)
        self.files = {}  # by commit
        self.requests = []
        self.faults = []
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, name, folder, branch="main"):
        """Returns the new commit."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr((name, sorted(files.items()))).encode()).hexdigest()
        self.files[commit] = files
        self.commits[name, branch] = commit
        self.commits[name, commit] = commit
        return commit

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        fault = hub.faults.pop(0) if hub.faults else None
        if fault == "stall":
            hub.closed.wait()
        else:
            self._send(*(fault or self._answer(path)))

    do_HEAD = do_GET

    def _answer(self, path):
        hub = self.server
        asked = (_INFO.fullmatch(path) or _FILE.fullmatch(path)).groupdict()
        commit = hub.commits.get((asked["name"], asked["revision"]))
        if commit is None:
            is_known = (asked["name"], "main") in hub.commits
            return 404, {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"}
        if "file" not in asked:
            siblings = [{"rfilename": file} for file in hub.files[commit]]
            return 200, {}, json.dumps({"id": asked["name"], "sha": commit, "siblings": siblings}).encode()
        content = hub.files[commit][asked["file"]]
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
