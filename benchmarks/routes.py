"""Races each store's two routes of reading: its own client, and plain requests for a link.

Usage: python benchmarks/routes.py. It needs git, and the servers that .ci/extras installs.
Only the Hub has both routes now, so for the others the plain requests are those of release 41305bb,
by urllib3. Both sides read 512 MiB in the same ranges, with 32 requests in flight.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import fsspec
import numpy as np

import tensorkeep as tk

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
import real_stores  # noqa: E402

LOAD = """
import json, sys, time, tensorkeep as tk
for _ in range(3):
    start = time.perf_counter(), time.process_time()
    tk.load(sys.argv[1], storage_options=json.loads(sys.argv[2]))
    print(time.perf_counter() - start[0], time.process_time() - start[1])
"""
OWN_CLIENT = """
import huggingface_hub as hub
hub.set_client_factory(lambda: hub.utils._http.default_client_factory())
"""
STAND_INS = """
import contextlib, hashlib, sys, servers
data = open(sys.argv[1], "rb").read()
digest = hashlib.sha1(data)
hashlib.sha1 = lambda _: digest  # or each request would hash the file again
with contextlib.ExitStack() as stack:
    kinds = servers.Web, servers.Google, servers.Hub
    web, gcs, hub = [stack.enter_context(servers.serving(kind)) for kind in kinds]
    web.files["m"] = gcs.files["m"] = hub.files["m"] = data
    hub.storage = web
    print(web.url, gcs.url, hub.url, flush=True)
    sys.stdin.read()
"""


def race(title, url, options, sides):
    times = [[], []]
    for _ in range(3):
        for found, (source, setup) in zip(times, sides, strict=True):
            command = [sys.executable, "-c", setup + LOAD, url, json.dumps(options)]
            lines = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)})
            found += [list(map(float, line.split())) for line in lines.splitlines()[1:]]
    plain, client = [[median(column) for column in zip(*own, strict=True)] for own in times]
    cells = [f"{time:.2f} ({cpu:.2f})" for time, cpu in (plain, client, np.divide(client, plain))]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main(folder, stack):
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true")
    subprocess.run(f"git archive 41305bb src | tar x -C {folder}", shell=True, check=True, cwd=ROOT)
    sides, extras = [(folder / "src", ""), (ROOT / "src", "")], Path(sys.prefix, "extras")
    tk.save({f"w{i}": np.full(8 << 20, i, "f4") for i in range(16)}, file := folder / "m")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", STAND_INS, file]
    server = stack.enter_context(subprocess.Popen(command, cwd=ROOT / "tests", **pipes))
    web, gcs, hub = server.stdout.readline().split()
    print("| Store | Plain requests | The store's client | Client over plain |\n|---|--:|--:|--:|")
    race("HTTP", f"{web}/m", {}, sides)
    race("GCS, a stand-in", "gs://b/m", {"token": "anon", "endpoint_url": gcs}, sides)
    both = [(ROOT / "src", ""), (ROOT / "src", OWN_CLIENT)]
    race("The Hub, a stand-in", "hf://o/r/m", {"endpoint": hub, "token": False}, both)
    authority = real_stores.write_certificate(folder / "certs")
    os.environ.update(AWS_CA_BUNDLE=authority, SSL_CERT_FILE=authority)
    for title, scheme, serving in (
        ("Azure, on Azurite", "az", real_stores.azurite),
        ("S3, on MinIO with TLS", "s3", real_stores.minio),
    ):
        options = stack.enter_context(serving(extras, folder))()
        (fs := fsspec.filesystem(scheme, **options)).mkdir("bucket")
        tk.save(tk.open(file), f"{scheme}://bucket/m", storage_options=options)
        race(title, f"{scheme}://bucket/m", options, sides)
    race("HTTPS, on MinIO", fs.sign("bucket/m", 3600), {}, sides)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as servers:
        main(Path(scratch), servers)
