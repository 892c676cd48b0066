"""`transfer` by itself: what reaches a target, in what order and on which threads."""

import hashlib
import threading
import time

import numpy as np
import pytest
from support import Unseekable, assert_same

import tensorkeep as tk
from tensorkeep.checkpoint import contents_of
from tensorkeep.tensor.transfer import Meter, Target, transfer
from tensorkeep.write.intake import take_in

pytestmark = pytest.mark.usefixtures("tiny_chunks")
ARRAYS = {
    f"t{i}": np.arange(n, dtype="f4") + i for i, n in enumerate([3, 0, 100, 5, 7, 24, 25, 300])
}
BYTES = b"".join(array.tobytes() for array in ARRAYS.values())


class Recording(Target):
    def __init__(self, ordered=False):
        self.puts, self.threads, self._ordered = [], set(), ordered

    def put(self, job, chunks):
        self.puts.append((job.position, b"".join(map(bytes, chunks))))
        self.threads.add(threading.get_ident())
        assert sum(map(len, chunks)) == job.size

    def is_ordered(self):
        return self._ordered


@pytest.fixture(params=["arrays", "view", "copy", "computed", "lazy", "blocks"])
def table(request, path):
    if request.param == "arrays":
        return take_in(ARRAYS)
    if request.param in ("lazy", "blocks"):
        cut = (lambda a: a) if request.param == "lazy" else (lambda a: np.array_split(a, 7))
        return take_in({k: tk.Lazy("f4", a.shape, lambda a=a: cut(a)) for k, a in ARRAYS.items()})
    if request.param == "computed":
        return take_in(tk.open({k: a.astype("f8") for k, a in ARRAYS.items()}).cast("float32"))
    tk.save(ARRAYS, path, checksums=True)
    return contents_of(tk.open(path, mode=request.param, verify=True)).table


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize("ordered", [False, True])
def test_each_byte_arrives_once_at_its_position(table, ordered, hashed):
    steps, caller, before = [], threading.get_ident(), threading.active_count()
    meter = Meter(lambda *step: steps.append((*step, threading.get_ident())), len(BYTES))
    digests = transfer(table, target := Recording(ordered), meter, hashed)
    position = 0
    for start, data in target.puts if ordered else sorted(target.puts):
        assert start == position and data == BYTES[start : start + len(data)]
        position += len(data)
    assert position == len(BYTES) and len(target.puts) < 50
    assert not ordered or target.threads == {caller}
    assert digests == [hashlib.sha256(a).hexdigest() for a in ARRAYS.values() if hashed]
    assert steps == sorted(steps) and steps[-1] == (len(BYTES), len(BYTES), caller)
    assert {step[2] for step in steps} == {caller} and threading.active_count() == before


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("hashed", [False, True])
def test_a_failing_target_stops_the_transfer_and_leaves_no_thread(table, hashed, error):
    class Failing(Recording):
        def put(self, job, chunks):
            if job.position > 500:
                raise error
            super().put(job, chunks)

    before = threading.active_count()
    with pytest.raises(error):
        transfer(table, Failing(), None, hashed)
    assert threading.active_count() == before


@pytest.mark.parametrize("mode", ["view", "copy"])
def test_small_neighbours_share_a_job_and_a_large_tensor_takes_many(path, mode):
    tk.save(ARRAYS, path)
    transfer(take_in(tk.open(path, mode=mode)), target := Recording(True))
    sizes = [len(data) for _, data in target.puts]
    assert sizes == [12, *[96] * 4, 16, 48, 96, 96, 4, *[96] * 12, 48]


def test_computing_is_spread_over_threads_and_plain_writes_are_not():
    both = threading.Barrier(2)
    met = []

    def meet(block):
        if len(met) < 2:
            met.append(None)
            both.wait(20)
        return block

    transfer(take_in(tk.combine(meet, ARRAYS)), Recording())

    class Slow(Recording):
        def put(self, job, chunks):
            time.sleep(0.002)
            super().put(job, chunks)

    transfer(take_in(ARRAYS), target := Slow())
    assert target.threads == {threading.get_ident()}


@pytest.mark.parametrize("size", [4, 200])
@pytest.mark.parametrize(
    "options", [{}, {"checksums": True}, {"max_shard_size": 1}, {"threads": 1}]
)
def test_a_lazy_that_overwrites_an_array_comes_after_those_before_it(tmp_path, size, options):
    """Each array is saved as it stands at its turn in the file."""
    before, after = np.zeros(size, "f4"), np.zeros(size, "f4")

    def overwrite():
        before[:] = after[:] = 1
        return before

    tensors = {"a": before, "b": tk.Lazy("float32", size, overwrite), "c": after}
    tk.save(tensors, tmp_path / "m", **options)
    expected = {"a": np.zeros(size, "f4"), "b": np.ones(size, "f4"), "c": np.ones(size, "f4")}
    assert_same(tk.load(tmp_path / "m", verify=True), expected)


def test_a_checksum_is_of_the_bytes_that_were_written():
    array = np.zeros(200, "f4")

    class Meddling(Recording):
        def put(self, job, chunks):
            array[:] += 1
            super().put(job, chunks)

    [digest] = transfer(take_in({"w": array}), target := Meddling(True), None, True)
    assert hashlib.sha256(b"".join(data for _, data in target.puts)).hexdigest() == digest


@pytest.mark.parametrize("name", ["t0", "t2", "t3", "t4", "t7"])
@pytest.mark.parametrize("change", [lambda c: c, lambda c: c.cast("float64")])
def test_damage_is_found_in_whichever_tensor_it_lies(name, change):
    data = bytearray(tk.dumps(ARRAYS, checksums=True))
    data[data.rindex(ARRAYS[name].tobytes()) if name != "t0" else len(data) - len(BYTES)] ^= 1
    with pytest.raises(tk.ChecksumError, match="is damaged"):
        tk.load(change(tk.open(bytes(data), mode="copy", verify=True)))
    with pytest.raises(tk.ChecksumError, match="is damaged"):
        tk.save(change(tk.open(bytes(data))), Unseekable(), checksums=True)
