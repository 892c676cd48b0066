"""Timing statements in turn, in a process that the case has to itself. Linux only."""

import ctypes
import gc
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(setup, statements, path, rounds, cold=False, repeat=1):
    """For each statement: its seconds in each round, and how many MiB it made resident."""
    job = json.dumps([setup, statements, str(path), rounds, cold, repeat])
    done = subprocess.run([sys.executable, __file__, job], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def paced(setup, statement, path, cold, repeat, source):
    """A function that times one round, in a process that imports tensorkeep from `source`."""
    setup = f"import sys; sys.path.insert(0, {str(source)!r})\n{setup}"
    job = json.dumps([setup, [statement], str(path), None, cold, repeat])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, job], **pipes) as process:

        def one_round():
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        one_round()
        yield one_round


def status_mib(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def once(work, path, out, cold, repeat):
    for name in [f for f in [Path(path), *Path(path).rglob("*")] if f.is_file()]:
        with open(name, "rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 16):
                pass
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # so that no side inherits a warm heap
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = status_mib("VmRSS")
    start = time.perf_counter()
    for _ in range(repeat):
        result = work()  # held, so that freeing it is not timed
    seconds = (time.perf_counter() - start) / repeat
    peak = status_mib("VmHWM") - before
    if isinstance(result, Future):  # work that goes on in the background
        result.result()
    del result
    shutil.rmtree(out, ignore_errors=True)
    out.unlink(missing_ok=True)
    return seconds, peak


def main(setup, statements, path, rounds, cold, repeat):
    out = Path(path).with_name("out")
    scope = {"path": path, "out": str(out)}
    exec(setup, scope)
    works = []
    for statement in statements:
        *first, last = statement.split("; ")
        exec(f"def work(): {'; '.join([*first, f'return {last}'])}", scope)
        works.append(scope["work"])
    if rounds is None:
        for _ in sys.stdin:
            print(once(works[0], path, out, cold, repeat)[0], flush=True)
        return
    results = [[] for _ in works]
    for turn in range(rounds + 1):
        # Each side goes first in its turn, and follows each other side as often.
        order = [(turn + step) % len(works) for step in range(len(works))]
        for side in order if turn % 2 else reversed(order):
            results[side].append(once(works[side], path, out, cold, repeat))
    # The first round pays for imports, and for memory that a virtual machine has given up.
    print(json.dumps([list(zip(*runs[1:], strict=True)) for runs in results]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
