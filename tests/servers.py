"""Loopback stand-ins for the Hugging Face dataset hub and for Cloud Storage."""

import hashlib
import http.client
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """A client may hang up at any time."""


@contextmanager
def serving(answer):
    """`answer(method, path, headers, body)` gives (status, headers, body). Yields the server's URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self.command, self.path, self.headers, sent)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def ranged(content, headers, **more):
    first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("Range") or "bytes=0-").groups()
    start = int(first) if first else max(0, len(content) - int(last))
    stop = min(len(content), int(last) + 1) if first and last else len(content)
    more["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
    return 206 if headers.get("Range") else 200, more, content[start:stop]


class Hub:
    """One gated dataset, `org/set`. `branches` maps a name to its files, and a commit is the hash of those."""

    def __init__(self, token):
        self.token, self.branches = token, {}

    def __call__(self, method, url, headers, body):
        path = unquote(urlsplit(url).path)
        match = re.fullmatch(r"(?:/api)?/datasets/org/set(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?", path)
        if not match or headers.get("Authorization") != f"Bearer {self.token}":
            return 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        verb, revision, name = match[1] or "revision", match[2] or "main", match[3]
        commits = {hashlib.sha1(repr(files).encode()).hexdigest(): files for files in self.branches.values()}
        commit = next(
            (c for c, files in commits.items() if c == revision or files is self.branches.get(revision)), None
        )
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"{}"
        files = commits[commit]
        entries = {f: {"type": "file", "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for f, c in files.items()}
        entries |= {f.rpartition("/")[0]: {"type": "directory", "size": 0, "oid": commit} for f in files if "/" in f}
        if verb == "revision":
            found = {"id": "org/set", "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        elif verb == "paths-info":
            found = [entries[p] | {"path": p} for p in parse_qs(body.decode())["paths"] if p in entries]
        elif name and name not in entries:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"{}"
        elif verb == "resolve":
            return ranged(files[name], headers, **{"X-Repo-Commit": commit, "ETag": entries[name]["oid"]})
        else:
            below = [p for p in entries if p.startswith(f"{name}/".lstrip("/"))]
            is_recursive = "recursive=true" in url.lower()
            found = [entries[p] | {"path": p} for p in below if is_recursive or p.rpartition("/")[0] == name]
        return 200, {"Content-Type": "application/json"}, json.dumps(found).encode()


class StrictStorage:
    """Stands before the Cloud Storage emulator. It enforces create-if-absent, and `fault` can answer in its place."""

    def __init__(self, port):
        self.port, self.fault, self.refused = port, lambda method, url, body: None, 0
        self._lock = threading.Lock()

    def __call__(self, method, url, headers, body):
        if status := self.fault(method, unquote(url), body):
            return status, {}, json.dumps({"error": {"code": status, "message": "injected"}}).encode()
        with self._lock:
            if "ifGenerationMatch=0" in url:
                bucket, name = re.search("/b/([^/]+)", url)[1], re.search(rb'"name": ?"(.*?)"', body)[1].decode()
                if self._forward("GET", f"/storage/v1/b/{bucket}/o/{name.replace('/', '%2F')}", {}, b"")[0] == 200:
                    self.refused += 1
                    return 412, {}, b'{"error": {"code": 412, "message": "Precondition Failed"}}'
            return self._forward(method, url, headers, body)

    def _forward(self, method, url, headers, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(method, url, body, dict(headers))
        with connection.getresponse() as response:
            kept = {k: v for k, v in response.getheaders() if k.lower() not in ("content-length", "server", "date")}
            return response.status, kept, response.read()
