"""A loopback file server that gives each connection a set rate, after a set delay.

It answers as much of S3's protocol as reading needs, so one throttle serves both kinds of URL.
Usage: python benchmarks/server.py FOLDER. It prints its port, and serves until its input ends.
"""

import email.utils
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

RATE, DELAY = 16e6, 0.030
_STEP = 256 << 10


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def begin(self, status, size, **headers):
        self.send_response(status)
        for key, value in {"Content-Length": size, **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()

    def do_GET(self):
        time.sleep(DELAY)
        url = urlsplit(self.path)
        path = (self.server.folder / unquote(url.path).lstrip("/")).resolve()
        if not path.is_relative_to(self.server.folder):
            self.begin(403, 0)
        elif "list-type" in url.query:
            self.listing(path, parse_qs(url.query).get("prefix", [""])[0])
        elif path.is_file():
            self.file(path)
        else:
            self.begin(404, 0)

    do_HEAD = do_GET

    def listing(self, bucket, prefix):
        keys = {str(f.relative_to(bucket)): f for f in bucket.rglob("*") if f.is_file()}
        rows = [
            f"<Contents><Key>{key}</Key><Size>{file.stat().st_size}</Size></Contents>"
            for key, file in sorted(keys.items())
            if key.startswith(prefix)
        ]
        body = (
            f"<ListBucketResult><KeyCount>{len(rows)}</KeyCount>{''.join(rows)}</ListBucketResult>"
        )
        self.begin(200, len(body))
        self.wfile.write(body.encode())

    def file(self, path):
        status = path.stat()
        headers = {"ETag": f'"{status.st_mtime_ns}"', "Accept_Ranges": "bytes"}
        headers["Last_Modified"] = email.utils.formatdate(status.st_mtime, usegmt=True)
        start, stop = 0, status.st_size
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(stop, int(asked[2]) + 1)
            headers["Content_Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        self.begin(206 if asked else 200, stop - start, **headers)
        began = time.perf_counter()
        with open(path, "rb") as file:
            for at in range(start, stop, _STEP) if self.command == "GET" else ():
                size = min(_STEP, stop - at)
                time.sleep(max(0, began + (at + size - start) / RATE - time.perf_counter()))
                self.connection.sendfile(file, at, size)


class Server(ThreadingHTTPServer):
    request_queue_size = 256


if __name__ == "__main__":
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder = Path(sys.argv[1]).resolve()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(server.server_port, flush=True)
        sys.stdin.read()
