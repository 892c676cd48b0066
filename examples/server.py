"""A server that checks each upload, and serves a bfloat16 cast of it that is never written.

As a script, it uploads a file to itself and reads some rows back. That needs the extra `remote`.
"""

import os
import re
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np

import tensorkeep as tk

MOST_BYTES = 1 << 30
CHUNK_BYTES = 1 << 20


def copy(source, dest, size):
    while size and (data := source.read(min(size, CHUNK_BYTES))):
        size -= dest.write(data)


def check(path):
    """Raise unless this is sound safetensors that stays under the limit once it is loaded."""
    with tk.open(path, format="safetensors", mode="copy") as upload:
        if sum(info.nbytes for info in upload.infos.values()) > MOST_BYTES:
            raise ValueError("With its ties and views, it is too large.")
        if problems := tk.verify(upload).problems:
            raise ValueError(problems[0])


class Handler(BaseHTTPRequestHandler):
    def file(self):
        return self.server.folder / f"{self.path.encode().hex()}.safetensors"

    def do_PUT(self):
        size = int(self.headers.get("Content-Length", -1))
        if not 0 <= size <= MOST_BYTES:
            return self.send_error(413)
        try:
            with tempfile.TemporaryDirectory(dir=self.server.folder) as waiting:
                path = Path(waiting, "upload")
                with path.open("wb") as file:
                    copy(self.rfile, file, size)
                check(path)
                path.replace(self.file())
        except (tk.Error, ValueError) as error:
            return self.send_error(400, explain=str(error).replace(str(path), "The upload"))
        self.send_response(201)
        self.end_headers()

    def do_GET(self):
        try:
            stored = self.file().open("rb")
        except OSError:
            return self.send_error(404)
        # With no checksums, nothing is read until a range asks for it.
        with stored, tk.as_file(tk.open(stored).cast("bfloat16"), checksums=False) as cast:
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, last = map(int, asked.groups()) if asked else (0, cast.size)
            last = min(last, cast.size - 1)
            if start > last:
                return self.send_error(416)
            self.send_response(206 if asked else 200)
            self.send_header("ETag", f'"{os.fstat(stored.fileno()).st_mtime_ns}"')
            self.send_header("Content-Length", last + 1 - start)
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{last}/{cast.size}")
            self.end_headers()
            cast.seek(start)
            copy(cast, self.wfile, last + 1 - start)


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = Path(folder)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, serving(folder) as url:
        body = tk.as_file({"w": np.arange(4e6, dtype="float32").reshape(-1, 4)}, checksums=True)
        urlopen(Request(f"{url}/model", body, {"Content-Length": body.size}, method="PUT"))
        with tk.open(f"{url}/model") as served:
            print(repr(served.sliced("w")[:2]))
