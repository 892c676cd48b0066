"""Loopback stand-ins: a plain web server, the Hub as huggingface_hub calls it, and GCS."""

import base64
import email.utils
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=None):
        if not isinstance(body, bytes):
            body, headers = (
                json.dumps(body).encode(),
                {"Content-Type": "application/json", **(headers or {})},
            )
        self.send_response(status)
        length = {"Content-Length": len(body)} if self.server.tells_length else {}
        self.close_connection = self.close_connection or not length
        for key, value in {**length, **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.stalls:
            self.server.ended.wait()
        if self.drops:
            body, self.close_connection = body[: len(body) // 2], True
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def ranged(self, data, headers):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not asked or not self.server.serves_ranges:
            self.server.wholes += self.command == "GET"
            return self.reply(200, data, headers)
        start = int(asked[1]) + self.server.shift
        part = data[start : int(asked[2]) + 1 + self.server.shift]
        part = part[: self.server.longest]
        where = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        where = where if self.server.tells_total else where.partition("/")[0] + "/*"
        self.server.sent += len(part)
        return self.reply(206 if part else 416, part, {**headers, "Content-Range": where})

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        with server.lock:
            server.log.append((self.command, self.path))
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
            fault = server.faults.pop(0) if server.faults else server.always
            server.lock.notify_all()
            text, count = server.gathers
            if text in self.path and not server.lock.wait_for(
                lambda: server.most_busy >= count, 30
            ):
                server.gathers = "", 0
        time.sleep(server.delay)
        with server.lock:
            server.busy -= 1
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.query = {key: values[0] for key, values in parse_qs(url.query).items()}
        self.drops, self.stalls = fault == "drop", fault == "stall"
        server.headers.append(self.headers)
        if fault == "silence":
            server.ended.wait()
            return
        self.reply(fault) if isinstance(fault, int) else self.answer(url.path, server.files)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET


class Web(Handler):
    def answer(self, path, files):
        data = files.get(unquote(path[1:]))
        if self.command == "PUT":
            return self.reply(200)
        if data is None:
            return self.reply(404)
        number = int(hashlib.sha1(data).hexdigest()[:7], 16)
        value = email.utils.formatdate(number, usegmt=True)
        return self.ranged(data, {self.server.validator: value})


class Hub(Handler):
    def described(self, name):
        data = self.server.files[name]
        return {
            "type": "file",
            "path": name,
            "size": len(data),
            "oid": hashlib.sha1(data).hexdigest(),
        }

    def missing(self):
        self.reply(404, {"error": "no such entry"}, {"X-Error-Code": "EntryNotFound"})

    def answer(self, path, files):
        if "/o/renamed" in path:
            return self.reply(307, headers={"Location": self.path.replace("/o/renamed", "/o/r")})
        kind, rest = re.fullmatch(
            r"(?:/api/models)?/o/r/?(\w*)(?:/main/?)?(.*)", unquote(path)
        ).groups()
        if kind == "tree":
            inside = [
                name.removeprefix(rest).lstrip("/") for name in files if name.startswith(rest)
            ]
            paths = {f"{rest}/{name.partition('/')[0]}".lstrip("/") for name in inside}
            rows = [
                self.described(p) if p in files else {"type": "directory", "path": p, "oid": "0"}
                for p in paths
            ]
            return self.reply(200, rows) if rows or not rest else self.missing()
        if kind == "resolve" and rest in files:
            tag = f'"{self.described(rest)["oid"]}"'
            if self.server.storage:
                self.server.storage.files[tag[1:-1]] = files[rest]
                place = f"{self.server.storage.url}/{tag[1:-1]}?sig=1"
                facts = {"X-Linked-Size": len(files[rest]), "X-Repo-Commit": "0" * 40}
                return self.reply(302, headers={"Location": place, "X-Linked-ETag": tag, **facts})
            return self.ranged(files[rest], {"ETag": tag})
        if kind == "preupload":
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(
                200, {"files": [file | how for file in json.loads(self.body)["files"]]}
            )
        if kind == "commit":
            return self.commit(files, list(map(json.loads, self.body.splitlines())))
        if kind == "paths":
            return self.reply(200, [])
        return self.missing() if kind else self.reply(200, {"id": "o/r", "sha": "0" * 40})

    def commit(self, files, lines):
        gone = [line["value"]["path"] for line in lines if line["key"] == "deletedFile"]
        if set(gone) - set(files):
            return self.missing()
        for name in gone:
            del files[name]
        added = [line["value"] for line in lines if line["key"] == "file"]
        files.update({file["path"]: base64.b64decode(file["content"]) for file in added})
        return self.reply(
            200, {"commitUrl": f"{self.server.url}/o/r/commit/1", "commitOid": "1" * 40}
        )


class Google(Handler):
    def described(self, name):
        data = self.server.files[name]
        generation = str(int(hashlib.sha1(data).hexdigest()[:9], 16))
        return {"bucket": "b", "name": name, "size": str(len(data)), "generation": generation}

    def answer(self, path, files):
        parts = list(map(unquote, path.split("/")))
        name = parts[-1]
        if parts[1] == "b":
            return self.in_parts("/".join(parts[2:]), files)
        if parts[-2:] == ["b", "b"]:
            return self.reply(200, {"name": "b"})
        if self.query.get("uploadType") in ("media", "multipart"):
            name, data = self.query.get("name"), self.body
            if self.query["uploadType"] == "multipart":
                _, fields, data = self.body.rpartition(b"\n--")[0].split(b"\n\n", 2)
                name = json.loads(fields.partition(b"\n--")[0])["name"]
            now = self.described(name)["generation"] if name in files else "0"
            if self.query.get("ifGenerationMatch", now) != now:
                return self.reply(412, {"error": {"code": 412, "message": "Precondition Failed"}})
            files[name] = data
            return self.reply(200, self.described(name))
        if self.query.get("uploadType") == "resumable":
            place = f"{self.server.url}/put/{quote(json.loads(self.body)['name'], safe='')}"
            return self.reply(200, {}, {"Location": place})
        if parts[1] == "put" and self.command == "DELETE":
            self.server.parts.pop(name, None)
            return self.reply(204)
        if parts[1] == "put" or "rewriteTo" in parts:
            so_far = self.server.parts.pop(name, b"") + self.body
            if self.headers.get("Content-Range", "").endswith("/*"):
                self.server.parts[name] = so_far
                return self.reply(308, headers={"Range": f"bytes=0-{len(so_far) - 1}"})
            files[name] = (
                so_far if parts[1] == "put" else files[parts[parts.index("rewriteTo") - 1]]
            )
            return self.reply(200, self.described(name) | {"done": True})
        if name == "o":
            prefix = self.query.get("prefix", "")
            names = [own for own in files if own.startswith(prefix)]
            deeper = [
                own for own in names if "delimiter" in self.query and "/" in own[len(prefix) :]
            ]
            folders = sorted({own[: own.index("/", len(prefix)) + 1] for own in deeper})
            items = [self.described(own) for own in names if own not in deeper]
            return self.reply(200, {"kind": "storage#objects", "items": items, "prefixes": folders})
        if name not in files or self.query.get("generation") not in (
            None,
            self.described(name)["generation"],
        ):
            return self.reply(404, {"error": {"code": 404, "message": "Not found"}})
        if self.command == "DELETE":
            del files[name]
            return self.reply(204)
        return (
            self.ranged(files[name], {})
            if "alt" in self.query
            else self.reply(200, self.described(name))
        )

    def in_parts(self, name, files):
        """The XML API's multipart upload."""
        parts, space = self.server.parts, 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'
        if not self.server.has_parts:
            return self.reply(400)
        if "uploadId" not in self.query:
            return self.reply(200, f"<Result {space}><UploadId>7</UploadId></Result>".encode())
        if self.command == "PUT":
            digest = hashlib.md5(self.body)
            assert base64.b64decode(self.headers["Content-MD5"]) == digest.digest()
            parts[self.query["partNumber"], digest.hexdigest()] = self.body
            return self.reply(200, headers={"ETag": digest.hexdigest()})
        listed = re.findall(r"Number>(\d+)<.*?<ETag>(\w+)", self.body.decode())
        if listed:
            files[name] = b"".join(parts[part] for part in listed)
        parts.clear()
        return self.reply(200, b"<CompleteMultipartUploadResult/>")


class Server(ThreadingHTTPServer):
    request_queue_size = 64
    tells_total = tells_length = True
    longest = None  # the most bytes of one answer
    storage = None  # the server that it redirects downloads to
    has_parts = True
    shift = 0  # it answers with a range this far from the one that was asked for
    serves_ranges, validator, delay, always = True, "ETag", 0, None

    def reset(self):
        self.log, self.faults, self.headers = [], [], []
        self.gathers = "", 0  # requests with this in their path wait until so many are under way
        self.sent = self.wholes = self.busy = self.most_busy = 0

    def handle_error(self, request, address):
        pass  # a client that has read enough hangs up


def google_login(server):
    return {"token": "anon", "endpoint_url": server.url, "project": "p"}


def use_as_hub(server, home, monkeypatch):
    """For child processes, since huggingface_hub reads these as it is imported."""
    settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "HF_TOKEN": "stand-in"}
    for key, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": "1"}).items():
        monkeypatch.setenv(key, value)


@contextmanager
def serving(handler):
    with Server(("127.0.0.1", 0), handler) as server:
        server.files, server.lock, server.ended = {}, threading.Condition(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.parts = {}
        server.reset()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
