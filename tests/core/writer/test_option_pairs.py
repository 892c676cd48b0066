"""Every writer, over every pair of options. tests/option_pairs.py has the model and the judge."""

import os
import pickle
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import option_pairs as pairs
import pytest

import tensorkeep as tk

pytestmark = pytest.mark.usefixtures("tiny_chunks")


class Pickling(Executor):
    """As a pool of processes, without the processes."""

    def submit(self, function, *arguments):
        function, arguments = pickle.loads(pickle.dumps((function, arguments)))
        future = Future()
        future.set_result(function(*arguments))
        return future


def saver_of(case, owner=tk):
    return owner.save_tree if case.tree and not case.transform else owner.save


def with_save(case, model, source, dest, options):
    result = saver_of(case)(source, dest, **options)
    files, index = pairs.files_at(dest)
    assert len(result.files) == len(files) + bool(index)
    assert result.aliases == tk.open(dest, mode="copy").aliases
    assert not case.progress or model.progress[-1] == (result.nbytes, result.nbytes)


def with_dumps(case, model, source, dest, options):
    return tk.dumps(source, **{name: options[name] for name in OF_DUMPS})


def with_as_file(case, model, source, dest, options):
    if case.transform in WITH_FUNCTIONS:
        options["checksums"] = model.has_checksums = False
    with tk.as_file(source, **{name: options[name] for name in OF_DUMPS}) as file:
        return b"".join(iter(lambda: file.read(1 + case.seed % 300), b""))


def with_buffer(case, model, source, dest, options):
    buffer = bytearray(20_000)
    return bytes(buffer[: saver_of(case)(source, buffer, **options).nbytes])


def with_writer(case, model, source, dest, options):
    del options["dedup"], options["progress"]
    firsts, model.has_checksums = {}, case.checksums
    with tk.Writer(dest, **options) as writer:
        for name, array in tk.load(source, mode="copy").items():
            if (first := firsts.setdefault(id(model.arrays[name]), name)) != name:
                writer.alias(name, first)
            elif array.ndim and case.seed % 2:
                writer.extend(name, array[:2])
                writer.extend(name, array[2:])
            else:
                writer.add(name, array)


def with_background(case, model, source, dest, options):
    with tk.BackgroundSaver() as saver:
        saver.save({"stale": np.full(400, 7.0)}, dest, max_shard_size=options["max_shard_size"])
        saver_of(case, saver)(source, dest, **options)


def with_background_and_workers(case, model, source, dest, options):
    with_background(case, model, source, dest, options | {"executor": Pickling()})


def with_manager(case, model, source, dest, options):
    """The third save links what has not changed, which is all of it."""
    if case.transform:
        source = tk.load_tree(source) if case.tree else tk.load(source)
    progress, model.has_checksums = options.pop("progress"), case.checksums is not False
    with tk.CheckpointManager(dest, keep=1, reuse=case.reuse, progress=progress, **options) as run:
        for step in range(3):
            run.wait()
            model.progress.clear()
            run.save(step, source)
    assert run.steps == [2]
    return run.path(2) if case.store else Path(run.path(2))


def with_delta(case, model, source, dest, options):
    """The options go to the delta. A plain save of the result must then keep what they said."""
    base = {name: array.copy() for name, array in model.arrays.items()} | {"gone": np.ones(2)}
    for array in base.values():
        array.reshape(-1)[1::9] = 77
    del base[min(base.keys() - {"gone"})]
    place, model.has_checksums = f"{dest}-delta", case.checksums
    tk.save_delta(source, place, base=base, **options)
    assert tk.verify(place).ok and bool(model.progress) == case.progress
    applied = tk.open(base).adapt(tk.adapters.delta(place, mode="copy"))
    tk.save(
        applied, dest, **{key: options[key] for key in ("max_shard_size", "checksums", "align")}
    )


def with_threads(case, model, source, dest, options):
    with ThreadPoolExecutor(2) as executor:
        with_save(case, model, source, dest, options | {"executor": executor})


def with_processes(case, model, source, dest, options):
    with_save(case, model, source, dest, options | {"executor": Pickling()})


def with_update(case, model, source, dest, options, in_place=False):
    """An old checkpoint has some names with other values, one to drop, and some that stay."""
    new, old = tk.open(source.copy() if isinstance(source, dict) else source), pairs.Model(case)
    names = [name for name in model.arrays if name not in ("net.layers.0.x", "net.layers.2.x")]
    kept = {name: model.arrays[name] for name in model.arrays.keys() - names}
    replaced = names if in_place else names[::2]
    old.arrays = {name: np.zeros_like(model.arrays[name], order="C") for name in replaced} | kept
    old.arrays |= {} if in_place else {"net.dropped": np.ones(40)}
    old.plain, model.has_checksums = model.plain, case.checksums
    first = {k: options[k] for k in ("max_shard_size", "checksums")}
    first["metadata"] = options["metadata"] if in_place else {"old": "1"}
    (tk.save_tree if case.tree else tk.save)(old.tree() if case.tree else old.arrays, dest, **first)
    own = {key: options[key] for key in ("durable", "threads", "progress")}
    if not in_place:
        own |= {"drop": ["net.dropped"], "metadata": options["metadata"] or {}, "dedup": case.dedup}
    given = new.select(where=lambda name, _: name in names)
    result = tk.update(dest, given, in_place=in_place, **own)
    assert result.aliases == tk.open(dest, mode="copy").aliases
    assert bool(model.progress) == case.progress
    # With no shard of two tensors, the largest one is all that shows the size.
    model.shard_bytes = max(pairs.SHARD_BYTES, *[array.nbytes for array in old.arrays.values()])
    model.stored_before = set(old.arrays) if case.dedup is None else None


def with_update_in_place(*arguments):
    with_update(*arguments, in_place=True)


NEVER = [False]
OF_DUMPS = ("metadata", "dedup", "checksums", "threads", "align")
WITH_FUNCTIONS = ("mapped", "map_and_split", "combine_whole")
WRITERS = {
    with_save: {},
    with_dumps: dict.fromkeys(["shards", "durable", "store", "progress"], NEVER),
    with_as_file: dict.fromkeys(["shards", "durable", "store", "progress"], NEVER),
    with_buffer: dict.fromkeys(["shards", "durable", "store"], NEVER),
    with_writer: {"dedup": ["tied"], "tree": NEVER, "progress": NEVER, "sharing": ["none", "ties"]},
    with_background: {},
    with_background_and_workers: {},
    with_manager: {"reuse": [False, True], "shards": [True], "transform": [None, "tie", "cast"]},
    with_delta: {"dedup": ["tied", "none"]},
    with_threads: {},
    # Each process runs a function for itself.
    with_processes: {"transform": [t for t in pairs.OPTIONS["transform"] if t != "map_and_split"]},
    with_update: {"dedup": [None, "tied", "views", "none"], "align": [8]},
    with_update_in_place: {"dedup": [None], "align": [8], "store": NEVER},
}


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_every_pair_of_options_gives_what_numpy_does(writer, reference, tmp_path):
    fixed = WRITERS[writer] | ({} if find_spec("fsspec") else {"store": NEVER})
    for number, case in enumerate(pairs.cases(1, **fixed)):
        print(case)
        os.mkdir(folder := tmp_path / str(number))
        dest = f"memory://pairs/{writer.__name__}/{number}/out" if case.store else folder / "out"
        model = pairs.Model(case)
        source = pairs.source_of(case, model, folder)
        if isinstance(source, dict) and "net" in source and "update" in writer.__name__:
            source = dict(model.arrays)
        elif isinstance(source, dict) and "net" in source and writer in (with_dumps, with_as_file):
            tk.save_tree(source, folder / "tree", dedup="views")
            source = tk.open(folder / "tree")
        options = pairs.options_of(case, model)
        dest = writer(case, model, source, dest, options) or dest
        pairs.judge(dest, case, model, reference)
        assert not [name for name in os.listdir(folder) if name.startswith(".")]
