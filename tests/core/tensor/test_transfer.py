"""`transfer` by itself: what reaches a target, in what order and on which threads."""

import hashlib
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from support import Unseekable, W, assert_same

import tensorkeep as tk
from tensorkeep._core import crew
from tensorkeep._core.checkpoint import contents_of
from tensorkeep._core.concurrency import DISTANT, capped
from tensorkeep._core.header.dtypes import U8, Spec
from tensorkeep._core.storage.source import Buffer, Source
from tensorkeep._core.tensor.stored import Stored
from tensorkeep._core.tensor.table import Table
from tensorkeep._core.tensor.transfer import Meter, Target, transfer
from tensorkeep._core.tensor.transfer.jobs import Cutter
from tensorkeep._core.tensor.transfer.pieces import Pages
from tensorkeep._core.tensor.transfer.running import Transfer
from tensorkeep._core.writer.intake import take_in

ARRAYS = {
    f"t{i}": np.arange(n, dtype="f4") + i for i, n in enumerate([3, 0, 100, 5, 7, 24, 25, 300, 65])
}
BYTES = b"".join(array.tobytes() for array in ARRAYS.values())


@pytest.fixture(autouse=True)
def tiny(tiny_chunks, monkeypatch):
    monkeypatch.setattr("tensorkeep._core.tensor.transfer.jobs._SMALL_ARRAY", 32)
    monkeypatch.setattr("tensorkeep._core.tensor.transfer.running._WORTH_A_WRITE", 24)


class Distant(Buffer):
    """Read as a URL is, and it notes each request."""

    needs, gap = DISTANT, 16
    view, borrow = Source.view, Source.borrow

    def __init__(self, data):
        super().__init__(data, "copy")
        self.asked = []

    def _read(self, offset, out):
        self.asked.append((offset, out.size))
        super()._read(offset, out)


def ranges_of(source, *ranges):
    return Table.of_tensors(
        {str(i): Stored(source, at, Spec(U8, (n,))) for i, (at, n) in enumerate(ranges)}
    )


def pieces_of(table):
    """For each job, the rows and the bytes of each of its pieces."""
    return [[(p.stop - p.row, p.size) for p in job.pieces] for job in Cutter(table, True).jobs]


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
    assert position == len(BYTES) and len(target.puts) < 60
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
    assert sizes == [12, *[96] * 4, 16, 48, 96, 96, 4, *[96] * 12, 48, 96, 96, 68]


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


def test_neighbours_are_one_piece_and_packing_counts_as_wider():
    small = {f"{i:03}": np.full(2, i, "f4") for i in range(300)}
    for tensors in (small, tk.open(tk.dumps(small))):
        assert pieces_of(take_in(tensors)) == [[(12, 96)]] * 25
    assert pieces_of(take_in({"w": np.zeros(48, ml_dtypes.float4_e2m1fn)})) == [[(1, 12)]] * 2
    assert pieces_of(take_in({"w": np.zeros(96, "u1")})) == [[(1, 96)]]


def test_a_job_of_a_store_counts_the_gaps_that_it_will_read():
    source = Distant(bytes(range(250)))
    near, far = [(i * 10, 8) for i in range(10)], [(i * 30, 8) for i in range(8)]
    assert list(map(len, pieces_of(ranges_of(source, *near)))) == [8, 2]
    assert list(map(len, pieces_of(ranges_of(source, *far)))) == [4, 4]
    transfer(ranges_of(source, *near[:5]), target := Recording())
    assert source.asked == [(0, 48)]
    assert target.puts == [(0, bytes(i for i in range(48) if i % 10 < 8))]


def test_large_pieces_are_written_from_where_they_lie_between_copies_of_small_ones():
    class Keeping(Recording):
        def put(self, job, chunks):
            super().put(job, chunks)
            self.shared = [np.shares_memory(np.frombuffer(own, "u1"), data) for own in chunks]

    data = np.arange(99, dtype="u1")
    source = Buffer(data, "view")
    transfer(ranges_of(source, (0, 4), (10, 30), (50, 4), (60, 4)), target := Keeping())
    assert target.shared == [False, True, False]
    assert target.puts == [(0, bytes([*range(4), *range(10, 40), *range(50, 54), *range(60, 64)]))]
    transfer(ranges_of(source, (0, 4)), target)
    assert target.shared == [True]


def test_a_target_that_cannot_borrow_gets_only_its_own_buffers_on_several_threads():
    class Pinned(Recording):
        borrows = False

        def __init__(self):
            super().__init__()
            self.buffers = []

        def buffer(self, size):
            self.buffers.append(buffer := np.empty(size, "u1"))
            return buffer

        def put(self, job, chunks):
            assert all(any(own.base is buffer for buffer in self.buffers) for own in chunks)
            time.sleep(0.005)
            super().put(job, chunks)

    transfer(take_in(ARRAYS), target := Pinned())
    assert len(target.threads) > 1 and 1 < len(target.buffers) <= 3
    transfer(take_in({"w": ARRAYS["t3"]}), target := Pinned())
    assert [buffer.size for buffer in target.buffers] == [20]


def test_a_job_that_is_larger_than_a_chunk_gets_a_buffer_to_match(monkeypatch):
    monkeypatch.setattr("tensorkeep._core.tensor.derived._LEAST_OF_EACH_TILE", 40)
    parts = {name: np.arange(60.0).reshape(30, 2) + i for i, name in enumerate("xy")}
    source = (
        tk.open({"a": np.ones(3, "f4")} | parts).cast("float64").concat(["x", "y"], "w", axis=1)
    )
    tk.save(source, stream := Unseekable(), threads=1)
    assert_same(tk.loads(stream.getvalue())["w"], np.concatenate(list(parts.values()), 1))


def test_mapped_pages_are_released_in_runs_of_about_two_chunks():
    class Noting(list):
        def release(self, *span):
            self.append(span)

    pages, source = Pages(), Noting()
    for offset in range(100, 500, 40):
        pages.touch(source, offset, 40)
    pages.release()
    assert source == [(100, 160), (260, 160), (420, 80)]


def test_a_failure_stops_the_transfers_beside_it():
    has_begun, is_given_up = threading.Event(), threading.Event()

    class Waiting(Recording):
        def put(self, job, chunks):
            super().put(job, chunks)
            with crew.waking(is_given_up.set):
                has_begun.set()
                assert is_given_up.wait(20)

    def work(job):
        if threading.current_thread() is threading.main_thread():
            assert has_begun.wait(20)
            raise KeyboardInterrupt
        transfer(take_in(ARRAYS), target)

    target = Waiting(True)
    with pytest.raises(KeyboardInterrupt):
        crew.run(work, [0, 1], 2)
    assert len(target.puts) == 1


def test_one_tensors_failure_is_not_hidden_by_another_that_waits_to_be_hashed():
    failed = threading.Event()

    def slow_at_first(block):
        if block[0] == 0:
            assert failed.wait(20)
            time.sleep(0.1)
        return block

    def failing():
        time.sleep(0.1)
        failed.set()
        raise ZeroDivisionError

    first = tk.combine(slow_at_first, {"a": np.arange(99.0)})
    source = tk.merge(first, {"b": tk.Lazy("float64", 99, failing, concurrent=True)})
    with pytest.raises(ZeroDivisionError):
        transfer(take_in(source), Target(), None, True)


def test_two_small_mapped_tensors_are_each_read_into_their_own_array(tmp_path):
    tk.save({"a": W, "b": -W}, tmp_path / "m")
    state = {"a": np.zeros_like(W), "b": np.zeros_like(W)}
    tk.load_into(state, tk.open(tmp_path / "m"))
    assert_same(state, {"a": W, "b": -W})
    assert_same(tk.load(tk.open(tmp_path / "m"), mode="copy"), state)


def test_checksums_of_packed_dtypes_are_of_the_packed_bytes(tmp_path):
    tensors = {"q": np.arange(6).astype("float4_e2m1fn"), "w": W}
    tk.save(tensors, tmp_path / "m", checksums=True)
    assert_same(tk.load(tmp_path / "m", verify=True, mode="copy"), tensors)


def test_an_interrupt_between_jobs_frees_the_parts_that_wait_for_their_turn(monkeypatch):
    start = Transfer._start

    def interrupted(self, job, in_caller):
        if threading.current_thread() is threading.main_thread():
            time.sleep(0.1)
            raise KeyboardInterrupt
        time.sleep(0.01)
        return start(self, job, in_caller)

    monkeypatch.setattr(Transfer, "_start", interrupted)
    with capped(2), pytest.raises(KeyboardInterrupt):
        transfer(take_in({"w": ARRAYS["t7"]}), Recording(), hashed=True)
