"""The calls of the Hugging Face Hub that `datasets` makes, served on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/datasets/(?P<name>[^/]+/[^/]+)(/(?P<call>[^/]+)/(?P<revision>[^/]+)/?(?P<path>.*))?")
_FILE = re.compile(r"/datasets/(?P<name>[^/]+/[^/]+)/(?P<call>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")
_NO_ENTRY = 404, {"X-Error-Code": "EntryNotFound"}, b""


class FakeDatasetHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # by (name, revision)
        self.files = {}  # by commit
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, name, folder):
        """Returns the new commit."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr((name, sorted(files.items()))).encode()).hexdigest()
        self.files[commit] = files
        self.commits[name, "main"] = commit
        self.commits[name, commit] = commit
        return commit

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(url.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        status, headers, body = self._answer(unquote(url.path), parse_qs(url.query) | form)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def _answer(self, path, options):
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        commit = self.server.commits.get((asked["name"], asked["revision"] or "main"))
        if commit is None:
            is_known = (asked["name"], "main") in self.server.commits
            return 404, {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"}, b""
        files = self.server.files[commit]
        if asked["call"] == "resolve":
            content = files.get(asked["path"])
            if content is None:
                return _NO_ENTRY
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content
        entries = _entries(files)
        answer = {"id": asked["name"], "sha": commit}
        if asked["call"] == "paths-info":
            answer = [entries[name] for name in options["paths"] if name in entries]
        elif asked["call"] == "tree":
            folder = PurePosixPath(asked["path"])
            depth = None if options.get("recursive") == ["True"] else 1
            answer = [entry for name, entry in entries.items() if folder in list(PurePosixPath(name).parents)[:depth]]
            if not answer:
                return _NO_ENTRY
        return 200, {}, json.dumps(answer).encode()

    def log_message(self, *_):
        pass


def _entries(files):
    entries = {}
    for name, content in files.items():
        entries[name] = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for folder in list(PurePosixPath(name).parents)[:-1]:
            entries[str(folder)] = {"type": "directory", "path": str(folder), "oid": "0"}
    return entries
