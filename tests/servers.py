"""Loopback stand-ins for the Hugging Face dataset hub, Cloud Storage and S3."""

import hashlib
import http.client
import json
import os
import re
import threading
import time
import zlib
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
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
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)
            if headers.get("Content-Length", len(body)) != len(body):  # a transfer that is cut off
                self.close_connection = True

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
                if forward(self.port, "GET", f"/storage/v1/b/{bucket}/o/{name.replace('/', '%2F')}", {}, b"")[0] == 200:
                    self.refused += 1
                    return 412, {}, b'{"error": {"code": 412, "message": "Precondition Failed"}}'
            return forward(self.port, method, url, headers, body)


def forward(port, method, url, headers, body):
    """Passes a request on to a server on loopback, and returns its answer."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, url, body, dict(headers))
    with connection.getresponse() as response:
        left_out = ("server", "date") if method == "HEAD" else ("content-length", "server", "date")
        kept = {k: v for k, v in response.getheaders() if k.lower() not in left_out}
        return response.status, kept, response.read()


class Bucket:
    """The part of Cloud Storage's JSON API that reads: listings, metadata and ranges, with latency and a log.

    `fault(name)` may give an answer in place of an object's content, and `describe` may edit metadata.
    """

    def __init__(self, latency=0.0, name="bucket"):
        self.latency, self.name, self.objects, self.log = latency, name, {}, []
        self.fault, self.describe = lambda name: None, lambda info, is_listing: info

    def upload(self, folder, prefix):
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        self.objects |= {f"{prefix}/{file.relative_to(folder)}": file.read_bytes() for file in files}
        return f"gs://{self.name}/{prefix}"

    def reads(self, part=""):
        """The names of the objects whose content was asked for, once for each request."""
        return [name for kind, name, _ in self.log if kind == "content" and part in name]

    def __call__(self, method, url, headers, body):
        time.sleep(self.latency)
        address = urlsplit(url)
        if f"/b/{self.name}/" not in f"{address.path}/":
            return failure(404)
        query, name = parse_qs(address.query), unquote(address.path.partition("/o/")[2])
        if query.get("alt") == ["media"]:
            answer = self.fault(name) or self._content(name, headers)
            self.log.append(("content", name, len(answer[2])))
            return answer
        self.log.append(("metadata", name, 0))
        if name:
            return self._json(self._info(name, False)) if name in self.objects else failure(404)
        prefix = query.get("prefix", [""])[0]
        names = sorted(name for name in self.objects if name.startswith(prefix))
        nested = [name for name in names if "delimiter" in query and "/" in name[len(prefix) :]]
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in nested})
        items = [self._info(name, True) for name in sorted(set(names) - set(nested))]
        return self._json({"kind": "storage#objects", "items": items, "prefixes": folders})

    def _content(self, name, headers):
        return ranged(self.objects[name], headers) if name in self.objects else failure(404)

    def _info(self, name, is_listing):
        content = self.objects[name]
        stamps = {
            "crc32c": hashlib.md5(content).hexdigest()[:8],
            "generation": str(zlib.crc32(content)),
            "etag": "CAE=",
        }
        return self.describe({"name": name, "bucket": self.name, "size": str(len(content)), **stamps}, is_listing)

    def _json(self, value):
        return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


def failure(status, message="injected", **headers):
    return status, headers, json.dumps({"error": {"code": status, "message": message}}).encode()


@contextmanager
def as_cloud_storage(answer):
    """Serves `answer`, and sends this process's gs:// requests to it, and those of the processes that it starts."""
    import gcsfs

    with serving(answer) as url:
        with mock.patch.dict(os.environ, STORAGE_EMULATOR_HOST=url, CLOUD_STORAGE_EMULATOR_ENDPOINT=url):
            gcsfs.GCSFileSystem.clear_instance_cache()
            yield answer
        gcsfs.GCSFileSystem.clear_instance_cache()


class RepeatingS3:
    """The part of S3's API that a dataset needs. Each write arrives twice, and the client hears the second's answer.

    That is what a client sees when a store has kept a write but lost its answer. It is many times as quick as moto.
    """

    def __init__(self):
        self.objects, self.repeated, self._lock = {}, 0, threading.Lock()  # each with its content and time

    def upload(self, folder, prefix):
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        self.objects = {f"{prefix}/{file.relative_to(folder)}": (file.read_bytes(), time.time()) for file in files}
        return f"s3://bucket/{prefix}"

    def download(self, prefix, folder):
        for name, (content, _) in self.objects.items():
            (file := folder / name.removeprefix(f"{prefix}/")).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return folder

    def __call__(self, method, url, headers, body):
        address = urlsplit(url)
        name = unquote(address.path).removeprefix("/bucket").removeprefix("/")
        with self._lock:
            if method in ("PUT", "DELETE"):
                self._write(method, name, headers, body)
                self.repeated += 1
                return self._write(method, name, headers, body)
            if not name:
                return self._list({key: values[0] for key, values in parse_qs(address.query).items()})
            if name not in self.objects:
                return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
            content, written = self.objects[name]
            stamps = {
                "ETag": f'"{hashlib.md5(content).hexdigest()}"',
                "Last-Modified": formatdate(written, usegmt=True),
            }
            return ranged(content, headers, **stamps)

    def _write(self, method, name, headers, body):
        if method == "DELETE":
            self.objects.pop(name, None)
            return 204, {}, b""
        if headers.get("If-None-Match") and name in self.objects:
            return 412, {}, b"<Error><Code>PreconditionFailed</Code><Condition>If-None-Match</Condition></Error>"
        self.objects[name] = (body, time.time())
        return 200, {"ETag": f'"{hashlib.md5(body).hexdigest()}"'}, b""

    def _list(self, query):
        prefix, entries = query.get("prefix", ""), {}
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            if "delimiter" in query and "/" in name[len(prefix) :]:
                folder = name[: name.index("/", len(prefix)) + 1]
                entries[folder] = f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>"
            else:
                content, written = self.objects[name]
                stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(written))
                facts = f"<Key>{name}</Key><Size>{len(content)}</Size><LastModified>{stamp}</LastModified>"
                entries[name] = f"<Contents>{facts}</Contents>"
        listed = f"<KeyCount>{len(entries)}</KeyCount>{''.join(entries.values())}"
        return 200, {}, f"<ListBucketResult>{listed}</ListBucketResult>".encode()


@contextmanager
def as_s3(answer):
    """Serves `answer`, and sends this process's s3:// requests to it."""
    import s3fs

    with serving(answer) as url:
        with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=url):
            s3fs.S3FileSystem.clear_instance_cache()
            yield answer
        s3fs.S3FileSystem.clear_instance_cache()
