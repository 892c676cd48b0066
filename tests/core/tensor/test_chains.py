"""Random chains of transforms, over every kind of source and mode, with numpy as the judge."""

import io
import pickle
import zipfile

import forge
import numpy as np
import pytest
from support import DTYPES, Unseekable, assert_same, random_slice

import tensorkeep as tk
from tensorkeep._core.checkpoint import contents_of
from tensorkeep._core.concurrency import DISTANT
from tensorkeep._core.storage import source as sources

pytestmark = pytest.mark.usefixtures("tiny_chunks")


class Distant(sources.Buffer):
    """Read as a URL is: in joined requests, ahead of need."""

    needs = DISTANT
    view = sources.Source.view
    fetch = sources.Source.fetch


class OnDisk:
    def __init__(self, array):
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def __array__(self, dtype=None, copy=None):
        return self._array.copy()


SHARED = np.empty(4096, "u1")


def in_the_shared_buffer(array):
    if array.nbytes > SHARED.size:
        return array
    out = np.ndarray(array.shape, array.dtype, SHARED)
    out[...] = array.copy()
    return out


def flipped(array):
    return in_the_shared_buffer(np.flip(array))


def rolled(array):
    return np.roll(array, 1)


def lazy(array, concurrent):
    give = np.array if concurrent else in_the_shared_buffer
    return tk.Lazy(
        array.dtype,
        array.shape,
        lambda: (give(array[i : i + 3]) for i in range(0, len(array), 3)),
        concurrent=concurrent,
    )


def pytorch_file(arrays, compression):
    """Each tensor is a view of one big-endian storage, which holds it transposed."""
    tensors, offset = {}, 0
    total = sum(array.size for array in arrays.values())
    for name, array in arrays.items():
        strides = tuple(s // 4 for s in array.copy(order="F").strides)
        tensors[name] = forge.tensor(forge.storage(total), array.shape, strides, offset)
        offset += array.size
    data = b"".join(array.astype(">f4").tobytes("F") for array in arrays.values())
    return forge.zip_file(tensors, {"0": data}, compression, byteorder=b"big")


def random_source(rng, arrays, folder, stack):
    """A source of `arrays`, and whether it pickles."""
    data = tk.dumps(arrays, checksums=bool(rng.integers(2)))
    kind = rng.integers(13 if arrays["a"].dtype == "f4" else 9)
    if kind >= 9:
        npz = io.BytesIO()
        (np.savez if kind % 2 else np.savez_compressed)(npz, **arrays)
        method = zipfile.ZIP_STORED if kind % 2 else zipfile.ZIP_DEFLATED
        data, kind = npz.getvalue() if kind > 10 else pytorch_file(arrays, method), rng.integers(5)
    (folder / "file").write_bytes(data)
    if kind == 2:
        stack.append(open(folder / "file", "rb"))  # noqa: SIM115
        return stack[-1], False
    if kind == 4:
        from tensorkeep._core.reader.formats import OpenOptions, read_source

        return tk.Checkpoint(read_source(Distant(data, "view"), OpenOptions())), False
    if kind == 5:
        tk.save(arrays, folder / "shards", max_shard_size=1, checksums=True)
    lazies = {name: lazy(array, rng.random() < 0.3) for name, array in arrays.items()}
    others = {name: OnDisk(a) if rng.integers(2) else a.copy("F") for name, a in arrays.items()}
    found = [data, folder / "file", None, io.BytesIO(data), None, folder / "shards"]
    return [*found, others, lazies, lazies][kind], kind in (0, 1, 5, 6)


def random_step(rng, checkpoint, arrays):
    name, other = (str(n) for n in rng.choice(list(arrays), 2))
    array, only = arrays[name], f"^{name}$"
    axis, choice, new = int(rng.integers(array.ndim)), rng.integers(9), f"n{rng.integers(1 << 40)}"
    rest = {key: value for key, value in arrays.items() if key != name}
    if choice == 0:
        axes = rng.permutation(array.ndim).tolist()
        return checkpoint.transpose(only, axes), rest | {name: array.transpose(axes)}
    if choice == 1:
        cut = int(rng.integers(array.shape[axis] + 1))
        sizes = {name: cut, new: array.shape[axis] - cut}
        parts = dict(zip(sizes, np.split(array, [cut], axis), strict=True))
        return checkpoint.split(name, sizes, axis=axis - array.ndim), rest | parts
    if choice in (2, 3) and array.size < 500:
        fits = np.delete(array.shape, axis).tolist()
        alike = [
            key
            for key, value in arrays.items()
            if (value.dtype, value.ndim) == (array.dtype, array.ndim)
            and np.delete(value.shape, axis).tolist() == fits
        ]
        names = [str(n) for n in rng.choice(alike, rng.integers(1, 4))]
        joined = np.concatenate([arrays[n] for n in names], axis)
        both = checkpoint.tie(f"{new}x", names[0])
        rest = {key: value for key, value in arrays.items() if key not in names}
        return both.concat(names, new, axis=axis), rest | {new: joined, f"{new}x": arrays[names[0]]}
    if choice == 4:
        dtype = DTYPES[rng.choice(["F64", "F32", "BF16", "F8_E4M3"])]
        return checkpoint.cast(dtype, where=only), rest | {name: array.astype("f4").astype(dtype)}
    if choice == 5:
        function = [flipped, rolled][rng.integers(2)]
        concurrent = function is rolled and rng.random() < 0.5
        changed = checkpoint.map(function, where=only, concurrent=concurrent)
        return changed, rest | {name: function(array).copy()}
    if choice == 6:
        return checkpoint.rename((only, new)), rest | {new: array}
    if choice == 7 and len(arrays) > 3:
        return checkpoint.select(exclude=only), rest
    again = checkpoint.select(f"^{other}$").rename((".+", new))
    parts = [checkpoint, tk.open(again, verify=True, mode="copy")]
    return tk.merge(*parts[:: rng.choice([1, -1])]), arrays | {new: arrays[other]}


def random_index(rng, shape):
    index = [
        int(rng.integers(-n, n)) if n and rng.random() < 0.3 else random_slice(rng, n)
        for n in shape
    ]
    if shape[0] and rng.random() < 0.2:
        return (rng.integers(-shape[0], shape[0], rng.integers(5)).tolist(), *index[1:2])
    if rng.random() < 0.3:
        at = int(rng.integers(len(index)))
        index[at:] = [...]
    if rng.random() < 0.2:
        index.insert(int(rng.integers(len(index) + 1)), None)
    return tuple(index)


def check_saving(rng, checkpoint, arrays, folder):
    bits = {DTYPES["F4"]: 4, DTYPES["F6_E3M2"]: 6}
    whole = {n: a for n, a in arrays.items() if a.size * bits.get(a.dtype, 8) % 8 == 0}
    checkpoint = checkpoint.select(where=lambda name, _: name in whole)
    options = {"checksums": bool(rng.integers(2)), "dedup": str(rng.choice(["tied", "views"]))}
    data = tk.dumps(checkpoint, **options)
    assert_same(tk.loads(data, verify=True), whole)
    tk.save(checkpoint, stream := Unseekable(), **options)
    assert stream.getvalue() == data
    tk.save(checkpoint, folder / "out", max_shard_size=int(rng.choice([200, 10**6])), **options)
    assert_same(tk.load(folder / "out", verify=True, mode="copy"), whole)


@pytest.mark.filterwarnings("ignore:A cast to float")
@pytest.mark.parametrize("seed", range(3))
def test_any_chain_gives_what_numpy_computes(seed, tmp_path, mode):
    rng = np.random.default_rng([seed, len(mode), ord(mode[0])])
    for turn in range(25):
        (folder := tmp_path / str(turn)).mkdir()
        dtype = DTYPES[rng.choice(["F32", "F32", "BF16", "F4", "F6_E3M2"])]
        shape = (4, *[int(rng.choice([1, 3, 4, 4])) for _ in range(rng.integers(3))])
        arrays = {n: rng.integers(-4, 5, shape).astype("f4").astype(dtype) for n in "abc"}
        files = []
        source, pickles = random_source(rng, arrays, folder, files)
        checkpoint = tk.open(source, mode=mode, verify=bool(rng.integers(2)))
        for _ in range(rng.choice([0, 3, 8, 40])):
            checkpoint, arrays = random_step(rng, checkpoint, arrays)
        assert_same(tk.load(checkpoint), arrays)
        by_key = {}
        for name, entry in contents_of(checkpoint).table.items():
            assert_same(arrays[name], arrays[by_key.setdefault(entry.tensor.key(), name)])
            assert_same(checkpoint[name], arrays[name])
            index = random_index(rng, arrays[name].shape)
            assert_same(checkpoint.sliced(name)[index], np.asarray(arrays[name][index]))
        assert tk.diff(checkpoint, arrays).equal
        check_saving(rng, checkpoint, arrays, folder)
        if pickles:
            assert_same(tk.load(pickle.loads(pickle.dumps(checkpoint))), arrays)
            table = pickle.loads(pickle.dumps(contents_of(checkpoint).table))
            assert_same(tk.load({name: entry.tensor for name, entry in table.items()}), arrays)
        for file in files:
            file.close()
